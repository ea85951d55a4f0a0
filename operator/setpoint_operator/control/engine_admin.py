"""What the control loop asks of engines beside knobs: the commit that they loaded, and their adapters."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import aiohttp
from pydantic import TypeAdapter

from setpoint_engine.core.wire import bearer
from setpoint_operator.control.workloads import Member
from setpoint_operator.spec.adapters import AdapterSpec
from setpoint_operator.status import AdapterState, AdapterStatus

_TIMEOUT = aiohttp.ClientTimeout(total=3)
_ADAPTERS = TypeAdapter(list[AdapterStatus])
_RETRY_SECONDS = 60  # for an adapter that failed: its files may have come since
_LONGEST_MESSAGE = 300
_WORST_FIRST = (AdapterState.FAILED, AdapterState.LOADING, AdapterState.READY)


class EngineAdmin:
    """All that it holds is a cache."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._commits: dict[Member, str | None] = {}
        self._told_at: dict[Member, float] = {}

    def keep_only(self, members: Sequence[Member]) -> None:
        """One that wasn't ready for a while is another Member meanwhile, so it is asked again."""
        self._commits = {each: self._commits[each] for each in members if each in self._commits}
        self._told_at = {each: self._told_at[each] for each in members if each in self._told_at}

    async def commits(self, members: Sequence[Member], token: str) -> dict[str, str | None]:
        """By name, of those that have answered. None for a folder."""

        async def read(member: Member) -> None:
            if reply := await self._call("GET", f"{member.url}/admin/model", token):
                commit = reply[1].get("commit") if isinstance(reply[1], dict) else None
                self._commits[member] = commit if isinstance(commit, str) and commit.isalnum() else None

        await asyncio.gather(*(read(each) for each in members if each.ready and each not in self._commits))
        return {each.name: self._commits[each] for each in members if each in self._commits}

    async def sync_adapters(
        self, members: Sequence[Member], wanted: Sequence[AdapterSpec], token: str
    ) -> list[AdapterStatus] | None:
        """Each one's worst state on any ready engine. None if one of them didn't answer."""
        ready = [each for each in members if each.ready]
        answers = await asyncio.gather(*(self._sync(each, wanted, token) for each in ready))
        if None in answers:
            return None
        reported = [each for answer in answers for each in answer or ()]
        return [
            min(
                (each for each in reported if each.name == adapter.name),
                key=lambda each: _WORST_FIRST.index(each.state),
                default=AdapterStatus(**adapter.model_dump(), state=AdapterState.PENDING),
            )
            for adapter in wanted
        ]

    async def _sync(
        self, member: Member, wanted: Sequence[AdapterSpec], token: str
    ) -> list[AdapterStatus] | None:
        url, body = f"{member.url}/admin/adapters", [each.model_dump() for each in wanted]
        if (held := _parse(await self._call("GET", url, token), body)) is None:
            return None
        now = time.monotonic()
        has_failed = any(each.state is AdapterState.FAILED for each in held)
        is_due = has_failed and now - self._told_at.setdefault(member, now) > _RETRY_SECONDS
        if {each.name: each.model for each in held} == {
            each.name: each.model for each in wanted
        } and not is_due:
            return held
        self._told_at[member] = now
        return _parse(await self._call("PUT", url, token, body), body)

    async def _call(self, method: str, url: str, token: str, body: object = None) -> tuple[int, Any] | None:
        """None where asking again may help."""
        headers = bearer(token)
        try:
            async with self._session.request(
                method, url, json=body, headers=headers, timeout=_TIMEOUT, allow_redirects=False
            ) as reply:
                is_passing = reply.status >= 500 and reply.status != 501
                return None if is_passing else (reply.status, await reply.json(content_type=None))
        except (aiohttp.ClientError, TimeoutError, ValueError):
            return None


def _parse(reply: tuple[int, Any] | None, wanted: list[dict[str, Any]]) -> list[AdapterStatus] | None:
    if reply is None:
        return None
    try:
        held = _ADAPTERS.validate_python(reply[1])
    except ValueError:
        why = f"the engine takes no such adapters (HTTP {reply[0]}): {reply[1]}"
        held = [AdapterStatus(**each, state=AdapterState.FAILED, message=why) for each in wanted]
    return [
        each.model_copy(update={"message": (each.message or "")[:_LONGEST_MESSAGE] or None}) for each in held
    ]
