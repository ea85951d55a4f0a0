"""Asks gateways how they are: which keys they have, whether their store answers, and how busy they are."""

import asyncio
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import aiohttp
from pydantic import BaseModel, Field

from setpoint_engine.core.wire import bearer
from setpoint_operator.control.workloads import GatewayHealth, GatewayWorkloads, Member, Workloads

_TIMEOUT = aiohttp.ClientTimeout(total=2)
_USUAL_SECONDS, _WITH_A_STORE_SECONDS = 10, 2
_Found = TypeVar("_Found", Workloads, GatewayWorkloads)


class _Store(BaseModel):
    problem: str | None
    shares_quotas: bool = Field(alias="sharesQuotas")


class _Answer(BaseModel):
    keys: str
    store: _Store | None = None
    cpu_seconds: float = Field(0, alias="cpuSeconds")


@dataclass(frozen=True)
class _Reading:
    time: float
    answer: _Answer | None
    cores: float | None = None  # since the reading before


class GatewayWatch:
    def __init__(self, session: aiohttp.ClientSession, clock: Callable[[], float]) -> None:
        self._session, self._clock = session, clock
        self._readings: dict[Member, _Reading] = {}

    async def with_health(self, found: _Found) -> _Found:
        serving = [each for each in found.gateways if each.ready]
        readings = await asyncio.gather(
            *(self._read(each, found.admin_token, found.keys) for each in serving)
        )
        self._readings = dict(zip(serving, readings, strict=True))
        return replace(found, gateway_health=_summed(self._readings, found.keys))

    async def _read(self, gateway: Member, token: str, keys: str | None) -> _Reading:
        """One that lacks the newest keys is asked on every pass."""
        last, now = self._readings.get(gateway, _Reading(-math.inf, None)), self._clock()
        pause = _WITH_A_STORE_SECONDS if last.answer and last.answer.store else _USUAL_SECONDS
        if now - last.time < pause and not _is_behind(last, keys):
            return last
        try:
            async with self._session.get(
                f"{gateway.url}/admin/health", headers=bearer(token), timeout=_TIMEOUT, allow_redirects=False
            ) as reply:
                answer = _Answer.model_validate_json(await reply.read())
        except (aiohttp.ClientError, TimeoutError, ValueError):
            return _Reading(now, None)
        if not last.answer or now <= last.time:
            return _Reading(now, answer)
        return _Reading(now, answer, max(0, answer.cpu_seconds - last.answer.cpu_seconds) / (now - last.time))


def _is_behind(reading: _Reading, keys: str | None) -> bool:
    return bool(keys) and not (reading.answer and reading.answer.keys == keys)


def _summed(readings: Mapping[Member, _Reading], keys: str | None) -> GatewayHealth:
    stores = [each.answer.store for each in readings.values() if each.answer and each.answer.store]
    cores = [each.cores for each in readings.values() if each.cores is not None]
    return GatewayHealth(
        behind=sum(_is_behind(each, keys) for each in readings.values()),
        has_store=any(each.shares_quotas for each in stores),
        store_problem=next((each.problem for each in stores if each.problem), None),
        cores=sum(cores) if cores and len(cores) == len(readings) else None,
    )
