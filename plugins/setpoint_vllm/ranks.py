"""Makes the schedulers of data-parallel ranks answer as one engine.

Nothing is kept between calls, since any of vLLM's HTTP processes may get the next.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from hashlib import sha256
from operator import itemgetter
from typing import Any

from setpoint_engine.core.records import PAST_ALL_STEPS
from setpoint_vllm.channel import STILL_RUNNING, Call, Reply, reply

Fields = dict[str, Any]
_CURSORS = {"steps": "step_cursor", "requests": "request_cursor"}  # as asked, and as answered
_SUMMED = ("max_num_seqs", "token_budget", "prefill_tokens_per_second", "kv_tokens")


async def ask_all(
    ask: Callable[[Call, int], Awaitable[Reply]], call: Call, ranks: int, *, in_lockstep: bool
) -> Reply:
    async def timed(rank: int) -> tuple[Reply, float]:
        return await ask(_for_rank(call, rank), rank), time.monotonic()

    heard = await asyncio.gather(*map(timed, range(ranks)))
    replies, times = [each for each, _ in heard], [at for _, at in heard]
    answers = [json.loads(each.body) for each in replies if each.status == 200]
    if call.path == "/admin/usage" and answers and all(each.status != STILL_RUNNING for each in replies):
        return reply({name: sum(each[name] for each in answers) for name in answers[0]})
    if refusals := [each for each in replies if each.status != 200]:
        return max(refusals)
    if call.path == "/admin/records":
        return reply(_one_report(answers, times, in_lockstep=in_lockstep))
    return reply(_one_load(answers)) if call.path == "/ready" else replies[0]


def _for_rank(call: Call, rank: int) -> Call:
    """A cursor has one digit for each rank, in base PAST_ALL_STEPS."""
    cursors = {
        name: str(int(text) // PAST_ALL_STEPS**rank % PAST_ALL_STEPS)
        for name, text in call.query.items()
        if name in _CURSORS and text.isdecimal() and len(text) < 4000 and int(text) != PAST_ALL_STEPS
    }
    return call._replace(query={**call.query, **cursors})


def _one_report(reports: Sequence[Fields], heard_at: Sequence[float], *, in_lockstep: bool) -> Fields:
    def together(records: str, moment: str) -> list[Fields]:
        """On our clock, since a rank may be on another node."""
        shifted = (
            each | {moment: each[moment] + at - report["now"]}
            for report, at in zip(reports, heard_at, strict=True)
            for each in report[records]
        )
        return sorted(shifted, key=itemgetter(moment))

    first, steps = reports[0], [each | {"overlaps": True} for each in together("steps", "start")]
    if in_lockstep:
        _mark_paced(steps)
    # A rank that missed a change of knobs must show, so that they are set again.
    odd_one = next((each for each in reports if each["knobs"] != first["knobs"]), None)
    shown = odd_one if odd_one and odd_one["revision"] < first["revision"] else first
    return first | {
        "instance": sha256("".join(each["instance"] for each in reports).encode()).hexdigest()[:32],
        "now": time.monotonic(),
        "config": first["config"] | {"data_parallel_ranks": len(reports), "ranks_in_lockstep": in_lockstep},
        "knobs": shown["knobs"],
        "revision_start": first["revision_start"] + heard_at[0] - first["now"],
        "steps": steps,
        "requests": together("requests", "arrival"),
        "open": together("open", "arrival"),
        "first_tokens": {key: wait for each in reports for key, wait in each["first_tokens"].items()},
        **{
            name: sum(each[name] * PAST_ALL_STEPS**rank for rank, each in enumerate(reports))
            for name in _CURSORS.values()
        },
    }


def _mark_paced(steps: Sequence[Fields]) -> None:
    """Of those that ran together, all but the largest only waited for it."""

    def size(step: Fields) -> tuple[int, int]:
        return step["prefill_tokens"] + step["decodes"], step["context"]

    largest: Fields | None = None
    for step in steps:
        if largest and step["start"] < largest["start"] + largest["seconds"] / 2:
            smaller, largest = sorted((step, largest), key=size)
            smaller["is_paced"] = True
        else:
            largest = step


def _one_load(loads: Sequence[Fields]) -> Fields:
    return loads[0] | {
        **{name: sum(each[name] for each in loads) for name in _SUMMED},
        "kv_usage": sum(each["kv_usage"] for each in loads) / len(loads),
        "is_short_of_memory": all(each["is_short_of_memory"] for each in loads),
        "requests": [request for each in loads for request in each["requests"]],
    }
