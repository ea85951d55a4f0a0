"""How the gateway speaks to engines, beyond OpenAI's API. Any other server simply ignores it."""

import asyncio
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from http import HTTPStatus
from typing import Any

import aiohttp
from aiohttp import web

from setpoint_engine.core.wire import (
    GATEWAY_HEADER,
    PRIORITY_HEADER,
    REQUEST_ID_HEADER,
    TENANT_HEADER,
    Usage,
    bearer,
)
from setpoint_gateway.config import AUDIO
from setpoint_gateway.ticket import Ticket

# Another kind of server may lack the first ones.
READINESS_PATHS = ("/ready", "/health", "/v1/models")
_CLIENT_HEADERS = ("Accept", "Anthropic-Version", "Anthropic-Beta")
KEY_HEADERS = ("Authorization", "X-Api-Key")
_USAGE_SECONDS = 60  # an engine answers once the request's work has stopped
_RECORDS_SECONDS = 5
_BRIEF = aiohttp.ClientTimeout(total=1)
_PAST_EVERY_STEP = str(10**12)  # as a cursor


class Link:
    def __init__(self, session: aiohttp.ClientSession, admin_token: str) -> None:
        self._session = session
        self.admin_token = admin_token

    @property
    def _identity(self) -> dict[str, str]:
        return {GATEWAY_HEADER: self.admin_token}

    @property
    def _admin(self) -> dict[str, str]:
        return bearer(self.admin_token)

    def forward(
        self, url: str, request: web.Request, body: bytes | aiohttp.Payload, ticket: Ticket
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        passed = _CLIENT_HEADERS if ticket.tenant.name else _CLIENT_HEADERS + KEY_HEADERS
        headers = {name: request.headers[name] for name in passed if name in request.headers}
        headers |= self._identity | {REQUEST_ID_HEADER: ticket.outcome.id, **ticket.trace_headers}
        # vLLM insists on JSON's, and curl says otherwise by default.
        is_form = request.path in AUDIO
        headers["Content-Type"] = request.headers.get("Content-Type", "") if is_form else "application/json"
        if ticket.tenant.name:
            headers |= self._admin  # in place of the tenant's key
            headers[TENANT_HEADER] = ticket.tenant.name
            headers[PRIORITY_HEADER] = str(ticket.priority or 0)
        return self._session.request(
            request.method, url + request.rel_url.raw_path, data=body, headers=headers, allow_redirects=False
        )

    async def probe(self, url: str, path: str) -> tuple[int, bytes]:
        async with self._session.get(url + path, headers=self._identity, allow_redirects=False) as reply:
            # With only this route to ask, a server that wants a key is at least there.
            is_locked = path == READINESS_PATHS[-1] and reply.status == HTTPStatus.UNAUTHORIZED
            return HTTPStatus.OK if is_locked else reply.status, await reply.read()

    async def close_to_others(self, url: str) -> None:
        async with self._session.put(
            f"{url}/admin/access", json={"gatewayOnly": True}, headers=self._admin, allow_redirects=False
        ) as reply:
            reply.raise_for_status()

    async def adapters_of(self, url: str) -> Mapping[str, str] | None:
        """Each one's state, by name. None from an engine that can load none."""
        try:
            return {each["name"]: each["state"] for each in await self._ask(url, "adapters")}
        except (TypeError, LookupError, ValueError):
            return None

    async def context_of(self, url: str) -> int | None:
        """Its model's `max_model_len`."""
        try:
            async with self._session.get(
                f"{url}/v1/models",
                headers=self._identity | self._admin,
                allow_redirects=False,
                timeout=_BRIEF,
            ) as reply:
                return int((await reply.json(content_type=None))["data"][0]["max_model_len"])
        except (aiohttp.ClientError, TimeoutError, TypeError, LookupError, ValueError):
            return None

    async def usage_of(self, url: str, request_id: str) -> Usage | None:
        """Of a request whose answer didn't say."""
        try:
            async with asyncio.timeout(_USAGE_SECONDS):
                return Usage(**await self._ask(url, "usage", request=request_id))
        except (aiohttp.ClientError, TimeoutError, TypeError, ValueError):
            return None

    async def records_of(self, url: str, request_id: str) -> list[Any]:
        """One for each choice."""
        report = await self.report_of(url, request=request_id)
        return list((report or {}).get("requests", ()))

    async def report_of(self, url: str, **query: str) -> dict[str, Any] | None:
        """Without its steps."""
        try:
            async with asyncio.timeout(_RECORDS_SECONDS):
                report = await self._ask(url, "records", steps=_PAST_EVERY_STEP, **query)
        except (aiohttp.ClientError, TimeoutError, ValueError):
            return None
        return report if isinstance(report, dict) else None

    async def _ask(self, url: str, route: str, **query: str) -> Any:
        async with self._session.get(
            f"{url}/admin/{route}", params=query, headers=self._admin, allow_redirects=False
        ) as reply:
            return await reply.json(content_type=None) if reply.status == 200 else None
