"""How the gateway speaks to engines, beyond OpenAI's API. Any other server simply ignores it."""

import asyncio
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from http import HTTPStatus

import aiohttp
from aiohttp import web

from setpoint_engine.core.wire import GATEWAY_HEADER, PRIORITY_HEADER, REQUEST_ID_HEADER, TENANT_HEADER, Usage
from setpoint_gateway.ticket import Ticket

# Another kind of server may lack the first ones.
READINESS_PATHS = ("/ready", "/health", "/v1/models")
_CLIENT_HEADERS = ("Accept", "Anthropic-Version", "Anthropic-Beta")
KEY_HEADERS = ("Authorization", "X-Api-Key")
_USAGE_SECONDS = 60  # an engine answers once the request's work has stopped


class Link:
    def __init__(self, session: aiohttp.ClientSession, admin_token: str) -> None:
        self._session = session
        self._identity = {GATEWAY_HEADER: admin_token}
        self._admin: Mapping[str, str] = {"Authorization": f"Bearer {admin_token}"}

    def forward(
        self, url: str, request: web.Request, body: bytes, ticket: Ticket
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        passed = _CLIENT_HEADERS if ticket.tenant.name else _CLIENT_HEADERS + KEY_HEADERS
        headers = {name: request.headers[name] for name in passed if name in request.headers}
        headers |= self._identity | {REQUEST_ID_HEADER: ticket.outcome.id}
        headers["Content-Type"] = "application/json"  # vLLM insists, and curl says otherwise by default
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

    async def usage_of(self, url: str, request_id: str) -> Usage | None:
        """Of a request whose answer didn't say."""
        try:
            async with (
                asyncio.timeout(_USAGE_SECONDS),
                self._session.get(
                    f"{url}/admin/usage",
                    params={"request": request_id},
                    headers=self._admin,
                    allow_redirects=False,
                ) as reply,
            ):
                return Usage(**await reply.json()) if reply.status == 200 else None
        except (aiohttp.ClientError, TimeoutError, TypeError, ValueError):
            return None
