"""How the gateway speaks to engines, beyond OpenAI's API. Any other server simply ignores it."""

import asyncio
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Self

import aiohttp
from aiohttp import web

from setpoint_gateway.ticket import Ticket

USAGE_HEADER, USAGE_COMMENT = "X-Setpoint-Usage", b": usage "
NOT_READY = b'"code":"not_ready"'  # in a 503 that is about the engine, not about the one request
_CLIENT_HEADERS = ("Content-Type", "Accept", "Authorization")
_USAGE_SECONDS = 3


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int

    @classmethod
    def parse(cls, text: str) -> Self | None:
        try:
            return cls(*map(int, text.split(",")))
        except (TypeError, ValueError):
            return None


class Link:
    def __init__(self, session: aiohttp.ClientSession, admin_token: str) -> None:
        self._session = session
        self._identity = {"X-Setpoint-Gateway": admin_token}
        self._admin: Mapping[str, str] = {"Authorization": f"Bearer {admin_token}"}

    def forward(
        self, url: str, request: web.Request, body: bytes, ticket: Ticket
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        headers = {name: request.headers[name] for name in _CLIENT_HEADERS if name in request.headers}
        headers |= self._identity | {"X-Request-Id": ticket.outcome.id}
        if ticket.tenant.name:
            headers |= self._admin  # a tenant's key goes no further
            headers["X-Setpoint-Tenant"] = ticket.tenant.name
            headers["X-Setpoint-Priority"] = str(ticket.priority or 0)
        return self._session.request(
            request.method, url + request.rel_url.raw_path, data=body, headers=headers, allow_redirects=False
        )

    async def probe(self, url: str) -> tuple[int, bytes]:
        async with self._session.get(f"{url}/ready", headers=self._identity, allow_redirects=False) as reply:
            return reply.status, await reply.read()

    async def close_to_others(self, url: str) -> None:
        async with self._session.put(
            f"{url}/admin/access", json={"gatewayOnly": True}, headers=self._admin, allow_redirects=False
        ) as reply:
            reply.raise_for_status()

    async def usage_of(self, url: str, request_id: str) -> Usage | None:
        """Of a request whose answer was cut off."""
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
