"""Claims each engine, for a while. One that no tuner has a claim on goes back to its own flags."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

import aiohttp
from pydantic import TypeAdapter

from setpoint_engine.core.records import Claimed
from setpoint_engine.core.wire import bearer
from setpoint_operator.control.workloads import Member
from setpoint_operator.status import FoundEngines

CLAIM_SECONDS = 45  # longer than another operator takes to step in
_TIMEOUT = aiohttp.ClientTimeout(total=3)
_CLAIMED = TypeAdapter(Claimed)


@dataclass(frozen=True)
class Target:
    """What a back end finds. An engine with a problem isn't called."""

    holder: str
    token: str
    engines: Sequence[Member]
    no_plugin: str  # what to do, as is the next
    wrong_token: str
    routers: Sequence[str] = ()  # the URLs of their metrics
    engines_per_replica: int = 1
    replicas: int | None = None  # that the workload is set to, if it has such a field
    silent: str = "it is ready, but doesn't answer; a NetworkPolicy or a mesh must let the operator reach it"

    @property
    def engines_meant(self) -> int:
        """Not all that there are: a rollout's surge, if asked for as replicas, would surge again."""
        if self.replicas is None:
            return sum(each.ready for each in self.engines)
        return self.replicas * self.engines_per_replica


@dataclass(frozen=True)
class Claims:
    """By name. An engine that didn't answer is in neither."""

    held: dict[str, FoundEngines] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)


async def claim(session: aiohttp.ClientSession, target: Target, seconds: float = CLAIM_SECONDS) -> Claims:
    claims = Claims()
    answers = await asyncio.gather(*(_claim(session, each, target, seconds) for each in target.engines))
    for engine, answer in zip(target.engines, answers, strict=True):
        if isinstance(answer, str):
            claims.problems[engine.name] = answer[:300]
        elif answer:
            claims.held[engine.name] = FoundEngines(
                model=answer.model[:200],
                settings=answer.settings[:500],
                knobs=answer.own_knobs,
                max_num_seqs=answer.capacity.max_num_seqs,
                max_num_batched_tokens=answer.capacity.max_num_batched_tokens,
            )
    return claims


async def _claim(
    session: aiohttp.ClientSession, engine: Member, target: Target, seconds: float
) -> Claimed | str | None:
    if engine.problem or not engine.url:
        return engine.problem
    try:
        async with session.put(
            f"{engine.url}/admin/claim",
            params={"holder": target.holder, "seconds": str(seconds)},
            headers=bearer(target.token),
            timeout=_TIMEOUT,
            allow_redirects=False,
        ) as reply:
            match reply.status:
                case 200:
                    return _CLAIMED.validate_json(await reply.read())
                case 401 | 403:
                    return target.wrong_token
                case 409:
                    return f"{(await reply.json())['error']['message']}; remove one of the two tuners"
                case 501:
                    return str((await reply.json())["why"])
            return None if reply.status >= 500 else target.no_plugin
    except (aiohttp.ContentTypeError, ValueError, LookupError, TypeError):
        return target.no_plugin
    except (aiohttp.ClientError, TimeoutError):
        return None
