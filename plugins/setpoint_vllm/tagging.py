"""Marks each request on its way from HTTP to the scheduler. That covers every route, and parses no body."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from setpoint_engine.core.wire import PRIORITY_HEADER, REQUEST_ID_HEADER, TENANT_HEADER

# Of the HTTP request that this task serves.
headers_of_caller: ContextVar[Mapping[str, str]] = ContextVar("headers_of_caller")


def tag_requests(client: Any) -> None:
    send = client.add_request_async

    async def send_tagged(request: Any, *arguments: Any, **options: Any) -> Any:
        tag(request, headers_of_caller.get({}))
        return await send(request, *arguments, **options)

    client.add_request_async = send_tagged


def tag(request: Any, headers: Mapping[str, str]) -> None:
    if tenant := headers.get(TENANT_HEADER):
        # No header can hold a line end, so no choice of salt reaches another tenant's prefixes.
        request.cache_salt = f"{tenant}\n{request.cache_salt or ''}"
    ours = {REQUEST_ID_HEADER: headers.get(REQUEST_ID_HEADER, "")[:64]}
    if (priority := headers.get(PRIORITY_HEADER, "")[:9]).isdecimal():
        request.priority, ours[PRIORITY_HEADER] = int(priority), priority
    request.trace_headers = {**(request.trace_headers or {}), **ours}
