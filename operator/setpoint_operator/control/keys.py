"""Asks gateways which keys they have, so that status can say when a revoked one has stopped working."""

import asyncio
from collections.abc import Sequence

import aiohttp

from setpoint_engine.core.wire import bearer
from setpoint_operator.control.workloads import Member

_TIMEOUT = aiohttp.ClientTimeout(total=2)


class KeyWatch:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._versions: dict[Member, object] = {}

    async def count_behind(self, gateways: Sequence[Member], token: str, version: str | None) -> int:
        """One that has the version isn't asked again."""
        serving = [each for each in gateways if each.ready and version]
        behind = [each for each in serving if self._versions.get(each) != version]
        answers = await asyncio.gather(*(self._version_at(each, token) for each in behind))
        self._versions = dict.fromkeys(serving, version) | dict(zip(behind, answers, strict=True))
        return sum(each != version for each in answers)

    async def _version_at(self, gateway: Member, token: str) -> object:
        headers = bearer(token)
        try:
            async with self._session.get(
                f"{gateway.url}/admin/health", headers=headers, timeout=_TIMEOUT, allow_redirects=False
            ) as reply:
                return (await reply.json())["keys"]
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
            return None
