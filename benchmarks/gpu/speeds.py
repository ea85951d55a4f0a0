"""How fast the GPU path is. Each returns its figure beside its target, and whether that is met."""

import gc
import math
import random
import time
from dataclasses import replace
from importlib.util import find_spec

import torch

from benchmarks.gpu.rig import BLOCK_SIZE, Rig
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.kernels.gpu.attention import PagedAttention
from setpoint_engine.kernels.gpu.batch import DeviceBatch, lay_out
from setpoint_engine.kernels.interface import FlatBatch, Span
from tests.support.decoders import RandomModel

DTYPE = torch.bfloat16


def decode_attention(device, scale):
    shape, (sequences, context) = replace(scale.large, num_layers=1), scale.attention_batch
    each = math.ceil(context / BLOCK_SIZE)
    blocks = random.Random(0).sample(range(sequences * each), sequences * each)
    spans = [Span([0], context - 1, blocks[index * each : (index + 1) * each]) for index in range(sequences)]
    attention = PagedAttention(shape, DTYPE, device.processors)
    layout, array = lay_out(FlatBatch.of(spans), BLOCK_SIZE, attention.tile_tokens)
    batch, on_device = (
        DeviceBatch.over(device.upload(array), layout),
        {"dtype": DTYPE, "device": device.target},
    )
    cache = torch.randn(len(blocks), *shape.block_shape(BLOCK_SIZE), **on_device)
    qkv = torch.randn(sequences, (shape.num_heads + 2 * shape.num_kv_heads) * shape.head_dim, **on_device)
    seconds = _seconds(
        device.capture(lambda: attention(qkv, cache[:, 0], batch, None, shape.head_dim**-0.5)), device, scale
    )
    read = sequences * context * 2 * shape.num_kv_heads * shape.head_dim * DTYPE.itemsize
    return _share(f"{sequences} contexts of {context} tokens", read, seconds, device, 0.8)


def one_sequence_step(device, scale):
    """All of it: scheduling, the graph, sampling and the wait."""
    shape = scale.large
    model = RandomModel(shape, DTYPE, 2 * scale.repeats + 8)
    rig = Rig(
        model, model.weights(device=device.target), device, scale, Knobs(1, 64, 64, 0.9), most_blocks=64
    )
    rig.add([1], model.positions - 1, temperature=0)
    heads = 2 * (shape.num_heads + shape.num_kv_heads) * shape.head_dim
    weights = (
        shape.num_layers * (heads + 3 * shape.intermediate_size) + shape.vocab_size
    ) * shape.hidden_size
    seconds = _seconds(rig.step, device, scale)
    return _share(f"{weights / 1e9:.1f} billion weights read", weights * DTYPE.itemsize, seconds, device, 0.7)


def throughput(device, scale):
    rng = random.Random(0)
    lengths = [(rng.randint(*scale.lengths), rng.randint(*scale.lengths)) for _ in range(scale.requests)]
    ours = _our_tokens_per_second(lengths, device, scale)
    text = f"{ours:.0f} output tokens/s for {len(lengths)} requests"
    if not find_spec("transformers"):
        return f"{text}; install Transformers for the ratio to it", True
    gc.collect()  # our pool makes way
    device.release_unused()
    # The batches are alike, and all of them would take minutes.
    theirs = _their_tokens_per_second(lengths[: scale.static_batch], device, scale)
    peer = f"Transformers' {theirs:.0f} on the first static batch of {scale.static_batch}"
    return f"{text}, {ours / theirs:.1f} times {peer} (target 10)", ours >= 10 * theirs


def _our_tokens_per_second(lengths, device, scale):
    shape, rng = scale.served, random.Random(0)
    model = RandomModel(shape, DTYPE, 2 * scale.lengths[1], normed=True, tied=True)
    rig = Rig(
        model, model.weights(device=device.target), device, scale, Knobs(len(lengths), 8192, 8192, 0.85)
    )
    for prompt, answer in lengths:
        rig.add(rng.choices(range(shape.vocab_size), k=prompt), answer, temperature=0)
    start = time.perf_counter()
    rig.drain()
    return sum(answer for _, answer in lengths) / (time.perf_counter() - start)


def _their_tokens_per_second(lengths, device, scale):
    from transformers import AutoModelForCausalLM, Qwen3Config

    shape = scale.served
    config = Qwen3Config(
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.intermediate_size,
        num_hidden_layers=shape.num_layers,
        num_attention_heads=shape.num_heads,
        num_key_value_heads=shape.num_kv_heads,
        head_dim=shape.head_dim,
        tie_word_embeddings=True,
    )
    with device.target:
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()
        prompts, answers = torch.tensor(lengths).T
        width = int(prompts.max())
        ids = torch.randint(shape.vocab_size, (len(lengths), width))
        mask = (torch.arange(width) >= width - prompts[:, None]).long()
    for steps in (2, int(answers.max())):  # the first warms it up
        start = time.perf_counter()
        device.download(model.generate(ids, attention_mask=mask, max_new_tokens=steps, do_sample=False))
    return int(answers.sum()) / (time.perf_counter() - start)


def _seconds(work, device, scale):
    for _ in ("to warm up", "to time"):
        start = time.perf_counter()
        for _ in range(scale.repeats):
            work()
        device.download(torch.empty(0, device=device.target))
    return (time.perf_counter() - start) / scale.repeats


def _share(what, read, seconds, device, target):
    share = read / seconds / device.bytes_per_second()
    rate = f"{read / seconds / 1e9:.0f} GB/s, {share:.0%} of memory bandwidth (target {target:.0%})"
    return f"{what} in {1000 * seconds:.2f} ms: {rate}", share >= target


ALL = (decode_attention, one_sequence_step, throughput)
