"""Marks each request with its caller, on its way from HTTP to the scheduler. That covers every route."""

import json
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from setpoint_engine.core.wire import PRIORITY_HEADER, REQUEST_ID_HEADER, TENANT_HEADER

REPEAT_TAG = "x-setpoint-repeat"  # its prompt is that of an earlier choice or beam


@dataclass
class Caller:
    """Of one HTTP request, which vLLM may turn into several of its own."""

    headers: Mapping[str, str] = field(default_factory=dict)
    requests_sent: int = 0
    refusal: str | None = None  # why vLLM found one of them invalid

    def tag(self, request: Any) -> None:
        if tenant := self.headers.get(TENANT_HEADER):
            # No header can hold a line end, so no choice of salt reaches another tenant's prefixes.
            request.cache_salt = f"{tenant}\n{request.cache_salt or ''}"
        if adapter := getattr(request, "lora_request", None):
            # vLLM keys prefixes by an adapter's name and path, which new weights may have too.
            request.cache_salt = f"{adapter.lora_int_id}\n{request.cache_salt or ''}"
        ours = {REQUEST_ID_HEADER: self.headers.get(REQUEST_ID_HEADER, "")[:64]}
        if (priority := self.headers.get(PRIORITY_HEADER, "")[:9]).isdecimal():
            request.priority, ours[PRIORITY_HEADER] = int(priority), priority
        # With n > 1, ids start with 0_, 1_ and so on. A client may choose ids, so the first always counts.
        choice = request.request_id.partition("_")[0]
        if self.requests_sent and ((choice.isdecimal() and choice != "0") or "-beam-" in request.request_id):
            ours[REPEAT_TAG] = "true"
        request.trace_headers = {**(request.trace_headers or {}), **ours}
        self.requests_sent += 1


current_caller: ContextVar[Caller] = ContextVar("current_caller")


def tag_requests(client: Any) -> None:
    send = client.add_request_async

    async def send_tagged(request: Any, *arguments: Any, **options: Any) -> Any:
        current_caller.get(Caller()).tag(request)
        return await send(request, *arguments, **options)

    client.add_request_async = send_tagged


def note_refusals(client: Any) -> None:
    add = client.add_request

    async def add_noting(*arguments: Any, **options: Any) -> Any:
        try:
            return await add(*arguments, **options)
        except Exception as error:
            if {"ValueError", "VLLMClientError"} & {each.__name__ for each in type(error).__mro__}:
                current_caller.get(Caller()).refusal = str(error)
            raise

    client.add_request = add_noting


def with_own_media_ids(body: bytes, tenant: str) -> bytes:
    """vLLM caches an image by the `uuid` that its client gives it, and no salt reaches that cache."""
    parts: list[dict[str, Any]] = []

    def note_parts(fields: dict[str, Any]) -> dict[str, Any]:
        if isinstance(content := fields.get("content"), list):
            parts.extend(part for part in content if isinstance(part, dict) and part.get("uuid") is not None)
        return fields

    try:
        request = json.loads(body, object_hook=note_parts)
        for part in parts:
            part["uuid"] = f"{tenant}/{part['uuid']}"
        return json.dumps(request).encode() if parts else body
    except ValueError:  # vLLM reads it the same way, and will say so
        return body
