"""Whether the GPU path computes what the reference does. Each returns what it saw, and whether it passed."""

import math
import random
import time
import warnings
from dataclasses import replace

import torch

from benchmarks.gpu.rig import BLOCK_SIZE, Rig
from setpoint_engine.core.config import Preemption, SwapConfig
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.kernels.gpu.decoder import TritonDecoder
from setpoint_engine.kernels.interface import FlatBatch, Span
from setpoint_engine.kernels.reference import ReferenceDecoder
from setpoint_engine.model.sampling.row import Sampler, SamplingParams
from testkit.engines.decoders import TOLERANCES, RandomModel, feed_raggedly

SAMPLINGS = (
    {"temperature": 0},
    {"temperature": 0.8, "seed": 1},
    {"top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 2, "seed": 2},
    {"top_p": 0.7, "frequency_penalty": 0.5, "logit_bias": {3: 1.0}, "seed": 3},
)


def kernels(device, scale):
    worst = 0.0
    for index, (dtype, head_dim) in enumerate(scale.kernel_cases):
        rng, longest = random.Random(index), scale.kernel_context
        shape = replace(scale.small, head_dim=head_dim)
        window = longest // 3 if index % 2 else None
        model = RandomModel(
            shape, dtype, longest, biased=index % 3 == 1, normed=index % 3 == 2, window=window
        )
        sequences = [rng.choices(range(shape.vocab_size), k=length) for length in (1, 17, longest)]
        size = (math.ceil(longest / BLOCK_SIZE) + 3, *shape.block_shape(BLOCK_SIZE))
        ours, theirs = (
            feed_raggedly(decoder, cache, BLOCK_SIZE, sequences, rng, [1, 1, 7, longest // 8])
            for decoder, cache in (
                (
                    TritonDecoder(shape, model.weights(), device),
                    torch.empty(size, dtype=dtype, device=device.target),
                ),
                (ReferenceDecoder(shape, model.weights(torch.float32)), torch.empty(size)),
            )
        )
        worst = max(worst, _error(ours, theirs, dtype))
    return f"{len(scale.kernel_cases)} shapes, worst error {worst:.2f} of its tolerance", worst <= 1


def graphs(device, scale):
    """A decode step at each size, as a padded graph and on the reference."""
    model, most = RandomModel(scale.small, torch.float16, BLOCK_SIZE), max(scale.graph_sizes)
    shape, rng = model.shape, random.Random(0)
    ours, theirs = (
        TritonDecoder(shape, model.weights(), device),
        ReferenceDecoder(shape, model.weights(torch.float32)),
    )
    cache = torch.zeros(most, *shape.block_shape(BLOCK_SIZE), dtype=model.dtype, device=device.target)
    plain = torch.zeros(cache.shape)
    ours.capture(cache, most + 1)
    lengths, worst = [0] * most, 0.0
    for size in (*scale.graph_sizes, *reversed(scale.graph_sizes)):
        spans = [
            Span([rng.randrange(shape.vocab_size)], lengths[i], [i]) for i in rng.sample(range(most), size)
        ]
        for span in spans:
            lengths[span.blocks[0]] += 1
        batch = FlatBatch.of(spans)
        expected = theirs.logits(theirs.forward(batch, plain))
        worst = max(worst, _error(ours.logits(ours.forward(batch, cache)).cpu(), expected, model.dtype))
    replayed = ours.graphs.replays == 2 * len(scale.graph_sizes)
    return f"{ours.graphs.replays} replays, worst error {worst:.2f} of its tolerance", replayed and worst <= 1


def live_resize_and_swap(device, scale):
    """Requests start in a pool so small that they are swapped, which then grows, and shrinks under them."""
    answer, block_size = scale.small_answer, scale.small_block_size
    model = RandomModel(scale.small, torch.float32, 8 + answer)
    knobs, swap = Knobs(len(SAMPLINGS), 64, 64, 0.5), SwapConfig(Preemption.SWAP, 4 * model.positions)
    rig = Rig(
        model,
        model.weights(),
        device,
        scale,
        knobs,
        block_size=block_size,
        swap=swap,
        most_blocks=len(SAMPLINGS) * math.ceil(8 / block_size),
    )
    rng = random.Random(0)
    requests = [
        rig.add(rng.choices(range(model.shape.vocab_size), k=8), answer, **each) for each in SAMPLINGS
    ]
    swaps = 0
    while not swaps and (plan := rig.step()).chunks:
        swaps = plan.preempted_by_swap
    rig.resize(rig.memory.blocks(knobs))
    pool, grown = rig.runner.cache, rig.runner.cache.capacity
    # Half of the pool is taken for a while, so that the requests' next blocks lie in slabs that will go.
    ballast = list(range(grown // 2, grown))
    pool.locate(FlatBatch.of([Span([0], 0, ballast)]))
    for _ in range(block_size + 1):
        rig.step()
    pool.give_back(ballast)
    start = time.perf_counter()
    rig.resize(2 * model.positions // block_size)
    pause = time.perf_counter() - start
    rig.drain()
    shrunk = pool.capacity

    same = [each.tokens for each in requests] == [
        _reference_tokens(model, request.tokens[:8], answer, sampling)
        for request, sampling in zip(requests, SAMPLINGS, strict=True)
    ]
    resized = f"{grown} blocks cut to {shrunk} in {1000 * pause:.0f} ms"
    text = f"{swaps} swapped; {resized}; tokens {'equal' if same else 'DIFFER'}"
    return text, same and swaps > 0 and shrunk < grown / 2


def one_wait_in_a_step(device, scale):
    model = RandomModel(scale.small, torch.float32, 16)
    rig = Rig(model, model.weights(), device, scale, Knobs(len(SAMPLINGS), 64, 64, 0.5), most_blocks=8)
    for sampling in SAMPLINGS:
        rig.add([1, 2], 2, **sampling)
    waits = []
    for _ in ("prefill", "decode"):
        with warnings.catch_warnings(record=True) as caught, device.warning_of_waits():
            warnings.simplefilter("always")
            rig.step()
        waits.append(sum("called a synchronizing" in str(each.message) for each in caught))
    return f"{waits[0]} in a prefill, {waits[1]} in a decode", waits == [1, 1]


def _reference_tokens(model, prompt, count, sampling):
    decoder = ReferenceDecoder(model.shape, model.weights())
    cache, tokens = torch.empty(1, *model.shape.block_shape(model.positions)), list(prompt)
    sampler, start = Sampler(SamplingParams(**sampling), prompt), 0
    for _ in range(count):
        hidden, start = decoder.forward(FlatBatch.of([Span(tokens[start:], start, [0])]), cache), len(tokens)
        tokens.append(sampler.sample(decoder.logits(hidden[-1:])[0]).id)
    return tokens


def _error(ours, theirs, dtype):
    relative = (ours - theirs).abs() / (TOLERANCES[dtype] * (1 + theirs.abs()))
    return float(relative.nan_to_num(math.inf).max())


ALL = (kernels, graphs, live_resize_and_swap, one_wait_in_a_step)
