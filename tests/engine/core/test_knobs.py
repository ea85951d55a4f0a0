import math

import pytest

from setpoint_engine.core.errors import SettingError
from setpoint_engine.core.knobs import Capacity, Knob, Knobs
from setpoint_engine.core.memory import MemoryPlan
from setpoint_engine.core.records import Ring


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, Knobs(64, 2048, 512, 0.9)),
        ({Knob.BUDGET: 32}, Knobs(32, 32, 32, 0.9)),
        ({Knob.BUDGET: 32, Knob.SEQUENCES: 1}, Knobs(1, 32, 32, 0.9)),
        ({Knob.CHUNK: 4096}, Knobs(64, 4096, 4096, 0.9)),
    ],
)
def test_defaults_give_way_to_what_is_given(given, expected):
    assert Knobs.starting(given) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(
            ({"maxNumSeqs": bad}, "maxNumSeqs must be a whole number")
            for bad in (0, -1, 1.5, True, "8", None)
        ),
        *(({"gpuMemoryUtilization": bad}, "above 0 and at most 1") for bad in (0, 1.01, math.nan, "0.5")),
        ({"maxNumSeqs": 4096}, r"maxNumSeqs \(4096\) must be at most maxNumBatchedTokens \(2048\)"),
        ({"maxNumBatchedTokens": 256}, r"chunkSize \(512\) must be at most"),
        ({"max_num_seqs": 2}, "not a knob; the knobs are maxNumSeqs, "),
    ],
)
def test_a_wrong_value_is_refused_by_name(changes, message):
    with pytest.raises(SettingError, match=message):
        Knobs().updated(changes)


def test_capacity_is_a_ceiling():
    Capacity(max_num_seqs=64).check(Knobs())
    with pytest.raises(SettingError, match="maxNumSeqs must be from 1 to 63"):
        Capacity(max_num_seqs=63).check(Knobs())


def test_a_larger_budget_leaves_fewer_blocks():
    plan = MemoryPlan(
        10_000, 1000, bytes_per_step_token=10, bytes_per_sequence=0, bytes_per_block=100, block_size=16
    )
    assert [plan.blocks(Knobs(1, budget, 1, 0.5)) for budget in (100, 300)] == [30, 10]
    with pytest.raises(SettingError, match=r"use 0\.61 to 1"):
        plan.check(Knobs(1, 500, 1, 0.5))


def test_a_ring_is_read_by_cursor_and_forgets_its_oldest():
    ring = Ring(3)
    for record in "abcde":
        ring.append(record)
    assert ring.since(0, 10) == (["c", "d", "e"], 5)
    assert ring.since(4, 10) == (["e"], 5)
    assert ring.since(0, 2) == (["d", "e"], 5)
    assert ring.since(99, 10) == ([], 5)
