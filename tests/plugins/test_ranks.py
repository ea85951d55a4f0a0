"""Data-parallel ranks as one engine. Each is the plugin's own `Control`, on a clock of its own."""

import asyncio
import json
import time

import pytest

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.memory import MemoryPlan
from setpoint_engine.core.records import PAST_ALL_STEPS, StepRecord
from setpoint_tuner.offline.records import REPORT
from setpoint_vllm.channel import Call
from setpoint_vllm.control import Control
from setpoint_vllm.ranks import ask_all

CONFIG, SKEWS = SchedulerConfig(MemoryPlan(1000, 0, 0, 0, 1, 16), 1024), (0, 5000, -70)


@pytest.fixture
def ranks():
    return [Control(CONFIG, ("m", ""), Knobs(), lambda: 0, lambda s=s: time.monotonic() + s) for s in SKEWS]


def ask(ranks, method, path, body=None, **query):
    async def one(call, rank):
        return ranks[rank].answer(call)

    call = Call(method, path, {name: str(each) for name, each in query.items()}, json.dumps(body).encode())
    status, answer = asyncio.run(ask_all(one, call, len(ranks), in_lockstep=True))
    return status, json.loads(answer)


def records(ranks, **query):
    return REPORT.validate_python(ask(ranks, "GET", "/admin/records", **query)[1])


def step(ranks, rank, start, tokens):
    record = StepRecord(start + SKEWS[rank], 0.1, 0, tokens, 0, 1, 1, 0, 0, 1, 0, 0, ())
    ranks[rank].recorder.add_step(record, is_for_probe=False)


def test_knobs_and_their_end_reach_every_rank(ranks):
    assert ask(ranks, "PUT", "/admin/claim", holder="a", seconds=60)[0] == 200
    assert ask(ranks, "PATCH", "/admin/knobs", {"maxNumSeqs": 7}, holder="a")[0] == 200
    assert [each.knobs.current.max_num_seqs for each in ranks] == [7] * 3
    assert ask(ranks, "GET", "/ready")[1]["max_num_seqs"] == 21
    assert ask(ranks, "PUT", "/admin/claim", holder="b", seconds=60)[0] == 409
    ask(ranks, "PUT", "/admin/claim", holder="a", seconds=0)
    assert ask(ranks, "PATCH", "/admin/knobs", {"maxNumSeqs": 7}, holder="a")[0] == 409
    assert [each.knobs.current for each in ranks] == [Knobs()] * 3


def test_each_record_is_read_once_on_one_clock_and_only_the_largest_step_is_timed(ranks):
    start = time.monotonic() - 1
    for rank, tokens in enumerate((0, 500, 20)):
        step(ranks, rank, start, tokens)
    first = records(ranks)
    assert [each.start for each in first.steps] == pytest.approx([start] * 3, abs=0.04)
    assert [each.prefill_tokens for each in first.steps if not each.is_paced] == [500]
    step(ranks, 2, start + 0.5, 9)
    assert [each.prefill_tokens for each in records(ranks, steps=first.step_cursor).steps] == [9]
    assert not records(ranks, steps=PAST_ALL_STEPS).steps and first.config.seats(Knobs()) == 3 * 64
