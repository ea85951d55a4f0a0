import random

import pytest
import torch

from setpoint_engine.kernels.device import Device
from setpoint_engine.kernels.interface import FlatBatch, Span
from setpoint_engine.model.memory.device_blocks import SlabPool

SLAB = 32


@pytest.fixture
def pool():
    return SlabPool((3, 5), torch.float32, Device(), slab_bytes=1)


def addresses(pool, ids):
    """Where a kernel would look."""
    numbers = pool.locate(FlatBatch.of([Span([0], 0, ids)])).blocks.tolist()
    return [pool.tensor.data_ptr() + number * pool.tensor.nbytes for number in numbers]


@pytest.mark.parametrize("seed", range(5))
def test_blocks_keep_their_contents_through_any_resizes_and_memory_follows(pool, seed):
    rng, live, target, base = random.Random(seed), set(), 0, pool.tensor.data_ptr()
    for _ in range(60):
        if rng.random() < 0.4:
            target = rng.randint(1, 300)
            assert pool.resize(target) == target
        for block in set(rng.sample(range(400), rng.randint(1, 80))) - live:
            pool.block(block).fill_(block)
            live.add(block)
        leaving = rng.sample(range(500), rng.choice([1, 100, 450]))  # some were never used
        pool.give_back(leaving)
        live -= set(leaving)

        needed = max(target, len(live))
        assert needed <= pool.capacity < needed + SLAB
        assert all((pool.block(block) == block).all() for block in live)
        assert not live or addresses(pool, list(live)) == [pool.block(block).data_ptr() for block in live]
    assert pool.tensor.data_ptr() == base


def test_growth_that_the_device_has_no_room_for_stops_short_and_leaves_some(pool, monkeypatch):
    add_slab = pool._add_slab

    def until_full(blocks):
        if pool.capacity >= 3 * SLAB:
            raise torch.OutOfMemoryError
        add_slab(blocks)

    monkeypatch.setattr(pool, "_add_slab", until_full)
    assert pool.resize(1000) == pool.capacity == 2 * SLAB


def test_a_block_past_the_pools_size_takes_what_room_there_is(pool, monkeypatch):
    add_slab = pool._add_slab

    def only_small(blocks):
        if blocks == SLAB:
            raise torch.OutOfMemoryError
        add_slab(blocks)

    monkeypatch.setattr(pool, "_add_slab", only_small)
    assert len(set(addresses(pool, [4, 9]))) == pool.capacity == 2
