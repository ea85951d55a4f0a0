"""The Triton kernels with no GPU: interpreted against the reference, and compiled ahead of time."""

import json
import math
import mmap
import os
import random
import subprocess
import sys
from collections import Counter

import pytest
import torch

from setpoint_engine.kernels.device import Device
from setpoint_engine.kernels.gpu.attention import PagedAttention
from setpoint_engine.kernels.gpu.batch import DeviceBatch, lay_out
from setpoint_engine.kernels.gpu.decoder import TritonDecoder
from setpoint_engine.kernels.gpu.graphs import ladder
from setpoint_engine.kernels.interface import DecoderShape, FlatBatch, Span
from setpoint_engine.kernels.reference import ReferenceDecoder, paged_attention
from testkit.engines.decoders import TOLERANCES, RandomModel, feed_raggedly
from testkit.processes import ROOT

SMALL = RandomModel(DecoderShape(30, 24, 20, 2, 2, 1, 16, 1e-5), torch.float32, 16)
MAP_NORESERVE = 0x4000


@pytest.mark.parametrize(
    ("dtype", "head_dim", "group", "block_size", "features"),
    [
        (torch.float32, 10, 3, 3, {"biased": True, "window": 5}),
        (torch.float32, 96, 7, 1, {"normed": True, "tied": True}),
        (torch.float16, 64, 1, 16, {"biased": True}),
        (torch.bfloat16, 128, 2, 8, {"normed": True}),
    ],
    ids=str,
)
def test_the_decoder_matches_the_reference_on_ragged_batches(dtype, head_dim, group, block_size, features):
    shape, rng = DecoderShape(40, 50, 1030, 2, 2 * group, 2, head_dim, 1e-5), random.Random(head_dim)
    model = RandomModel(shape, dtype, 18, **features)
    sequences = [rng.choices(range(shape.vocab_size), k=length) for length in (1, 4, 18)]
    size = (23, *shape.block_shape(block_size))
    ours, theirs = (
        feed_raggedly(decoder, cache, block_size, sequences, random.Random(0), [1, 2, 7, 17])
        for decoder, cache in (
            (TritonDecoder(shape, model.weights(), Device()), torch.empty(size, dtype=dtype)),
            (ReferenceDecoder(shape, model.weights(torch.float32)), torch.empty(size)),
        )
    )
    torch.testing.assert_close(ours, theirs, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


@pytest.mark.parametrize(("dtype", "per_token"), [(torch.float32, 2), (torch.bfloat16, 3)], ids=str)
def test_experts_and_adapters_match_the_reference(dtype, per_token):
    shape = DecoderShape(
        40, 50, 70, 2, 2, 1, 12, 1e-5, experts=3, experts_per_token=per_token, expert_size=70
    )
    model = RandomModel(shape, dtype, 40, unusual=dtype == torch.float32, normed=True)
    ours, theirs = (
        TritonDecoder(shape, model.weights(), Device()),
        ReferenceDecoder(shape, model.weights(torch.float32)),
    )
    for adapter in (5, 6, 7):
        ours.attach(adapter, model.adapter(adapter))
        theirs.attach(adapter, model.adapter(adapter, torch.float32))
    ours.detach(5)
    sequences, size = [list(range(length)) for length in (2, 3, 36)], (6, *shape.block_shape(16))
    ours, theirs = (
        feed_raggedly(decoder, cache, 16, sequences, random.Random(0), [2, 40], [7, 0, 6])
        for decoder, cache in ((ours, torch.empty(size, dtype=dtype)), (theirs, torch.empty(size)))
    )
    torch.testing.assert_close(ours, theirs, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("head_dim", "window", "processors"), [(64, None, 1), (96, 70, 8), (128, None, 8)])
def test_attention_over_long_split_contexts_beside_prefills(dtype, head_dim, window, processors):
    shape, rng = DecoderShape(1, 1, 1, 1, 6, 2, head_dim, 0), random.Random(head_dim)
    steps = [(0, 1), (63, 1), (64, 1), (rng.randint(520, 600), 1), (0, 22), (rng.randint(100, 140), 23)]
    torch.manual_seed(0)
    cache = torch.full((70, 2, 2, 16, head_dim), math.nan, dtype=dtype)
    unused, spans = rng.sample(range(len(cache)), len(cache)), []
    for start, count in rng.sample(steps, len(steps)):
        spans.append(Span([0] * count, start, [unused.pop() for _ in range(0, start + count, 16)]))
        for index, block in enumerate(spans[-1].blocks):
            cache[block, :, :, : start + count - 16 * index].normal_()
    batch, attention = FlatBatch.of(spans), PagedAttention(shape, dtype, processors)
    qkv = (2 * torch.randn(len(batch.token_ids), 10, head_dim)).to(dtype)

    layout, array = lay_out(batch, 16, attention.tile_tokens)
    ours = attention(
        qkv.flatten(1),
        cache.flatten(-2),
        DeviceBatch.over(torch.from_numpy(array), layout),
        window,
        head_dim**-0.5,
    )
    keys, values = cache.float().permute(2, 0, 3, 1, 4)
    theirs = paged_attention(qkv[:, :6].float(), keys, values, batch, window).flatten(1)
    torch.testing.assert_close(ours.float(), theirs, atol=TOLERANCES[dtype] / 4, rtol=TOLERANCES[dtype] / 4)


def test_offsets_hold_at_the_far_end_of_80_gb():
    decoder, block_shape = TritonDecoder(SMALL.shape, SMALL.weights(), Device()), SMALL.shape.block_shape(4)
    size = math.prod(block_shape)
    last = 80 * 10**9 // (4 * size)
    memory = mmap.mmap(-1, 4 * size * (last + 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    first, end = (
        torch.frombuffer(memory, dtype=torch.float32, count=size, offset=4 * size * i) for i in (0, last)
    )

    def run(cache, block):
        return [
            decoder.forward(FlatBatch.of([span]), cache)
            for span in (Span([1, 2], 0, [block]), Span([3], 2, [block]))
        ]

    near = torch.zeros(1, *block_shape)
    torch.testing.assert_close(run(first.view(1, *block_shape), last), run(near, 0), atol=0, rtol=0)
    assert torch.equal(end, near.flatten()) and not first.any()


def test_random_layers_are_unrelated_to_the_embedding():
    weights = RandomModel(DecoderShape(64, 32, 16, 1, 2, 1, 16, 1e-5), torch.float32, 1).weights()
    assert (
        torch.isin(weights.projections[0].weights[0].read(), weights.embedding.read()).float().mean() < 0.01
    )


def test_the_ladder_reaches_capacity_and_pads_little():
    assert [ladder(most) for most in (1, 3, 40)] == [[1], [1, 2, 3], [1, 2, 4, 8, 16, 24, 32, 40]]
    sizes = ladder(1024)
    assert len(sizes) < 30
    assert all(min(s for s in sizes if s >= rows) <= max(rows + 7, 1.25 * rows) for rows in range(1, 1025))


def test_a_padded_graph_does_what_a_plain_step_does_and_touches_no_other_block():
    plain, graphed = (TritonDecoder(SMALL.shape, SMALL.weights(), Device()) for _ in range(2))
    torch.manual_seed(0)
    caches = [torch.randn(20, *SMALL.shape.block_shape(4))]
    caches.append(caches[0].clone())
    graphed.capture(caches[1], 8)
    rng = random.Random(0)
    # Shrinking within a rung leaves the last step's rows in the buffer. Nine is past the ladder.
    for rows, length, replays in [(4, 1, 1), (3, 1, 2), (1, 1, 3), (5, 1, 4), (2, 2, 4), (9, 1, 4)]:
        blocks = rng.sample(range(20), 2 * rows)
        batch = FlatBatch.of(
            [Span([rng.randrange(30)] * length, rng.randrange(7), blocks[i::rows]) for i in range(rows)]
        )
        torch.testing.assert_close(graphed.forward(batch, caches[1]), plain.forward(batch, caches[0]))
        torch.testing.assert_close(*caches)
        assert graphed.graphs.replays == replays


# Each limit is the least of its generation: sm_86 and sm_89 run sm_80's code in 99 KiB, not its 163.
@pytest.mark.parametrize(("architecture", "shared_kib"), [(80, 99), (90, 227)])
@pytest.mark.slow
def test_every_kernel_compiles_within_shared_memory(architecture, shared_kib):
    """Triton keys its cache by a kernel's source."""
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(ROOT / ".tools/cache/triton"),
    }
    command = [sys.executable, "-m", "tests.engine.kernels.compile_ahead", str(architecture)]
    kernels = list(map(json.loads, subprocess.check_output(command, env=environment, cwd=ROOT).splitlines()))
    variants = Counter(kernel["name"] for kernel in kernels)
    assert variants == {"_attend": 16, "_gate": 4} | dict.fromkeys(
        ("_merge", "_rotate_and_cache", "_add_and_norm", "_grouped_linear"), 8
    )
    assert all(kernel["cubin"] for kernel in kernels)
    assert max(kernel["shared"] for kernel in kernels) <= shared_kib << 10
