"""How fast the GPU path is. Each returns its figure beside its target, and whether that is met."""

import gc
import math
import random
import time
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.engine import streams
from benchmarks.gpu.rig import BLOCK_SIZE, Rig
from setpoint_engine.core.knobs import Knobs
from setpoint_engine.kernels.gpu.attention import PagedAttention
from setpoint_engine.kernels.gpu.batch import DeviceBatch, lay_out
from setpoint_engine.kernels.gpu.decoder import TritonDecoder
from setpoint_engine.kernels.interface import FlatBatch, Span
from testkit.engines.decoders import RandomModel

DTYPE = torch.bfloat16


def decode_attention(device, scale):
    sequences, context = scale.attention_batch
    return _decodes(f"{sequences} contexts of {context} tokens", [context] * sequences, device, scale, 0.8)


def uneven_decode_attention(device, scale):
    """One long context must not hold up the others."""
    sequences, context = scale.attention_batch
    rng = random.Random(0)
    contexts = [scale.longest_context, *(rng.randint(1, context) for _ in range(sequences - 1))]
    what = f"one context of {contexts[0]} tokens and {sequences - 1} of up to {context}"
    return _decodes(what, contexts, device, scale, 0.6)


def prefill_attention(device, scale):
    """Against torch's own attention, which has contiguous keys."""
    shape, tokens = scale.large, scale.prefill_tokens
    ours = _attention_seconds([(0, tokens)], device, scale)
    query, key, value = (
        torch.randn(1, heads, tokens, shape.head_dim, dtype=DTYPE, device=device.target)
        for heads in (shape.num_heads, shape.num_kv_heads, shape.num_kv_heads)
    )
    attend = partial(scaled_dot_product_attention, query, key, value, is_causal=True, enable_gqa=True)
    share = _seconds(attend, device, scale) / ours
    rate = 2 * tokens**2 * shape.num_heads * shape.head_dim / ours / 1e12
    text = f"a prompt of {tokens} tokens in {1000 * ours:.2f} ms: {rate:.0f} TFLOP/s"
    return f"{text}, {share:.0%} of torch's speed (target 60%)", share >= 0.6


def _decodes(what, contexts, device, scale, target):
    seconds = _attention_seconds([(context - 1, 1) for context in contexts], device, scale)
    read = sum(contexts) * 2 * scale.large.num_kv_heads * scale.large.head_dim * DTYPE.itemsize
    return _share(what, read, seconds, device, target)


def _attention_seconds(chunks, device, scale):
    """Each chunk is its first position and its number of tokens. Their blocks are scattered."""
    shape, sizes = replace(scale.large, num_layers=1), [math.ceil(sum(each) / BLOCK_SIZE) for each in chunks]
    blocks = iter(random.Random(0).sample(range(sum(sizes)), sum(sizes)))
    spans = [
        Span([0] * tokens, start, list(islice(blocks, size)))
        for (start, tokens), size in zip(chunks, sizes, strict=True)
    ]
    attention = PagedAttention(shape, DTYPE, device.processors)
    layout, array = lay_out(FlatBatch.of(spans), BLOCK_SIZE, attention.tile_tokens)
    batch = DeviceBatch.over(device.upload(array), layout)
    draw = partial(torch.randn, dtype=DTYPE, device=device.target)
    cache = draw(sum(sizes), *shape.block_shape(BLOCK_SIZE))
    qkv = draw(layout.rows, (shape.num_heads + 2 * shape.num_kv_heads) * shape.head_dim)
    attend = partial(attention, qkv, cache[:, 0], batch, None, shape.head_dim**-0.5)
    return _seconds(device.capture(attend), device, scale)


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


def streams_over_http(device, scale):
    """`setpoint serve` itself, against bare greedy steps of the same batch."""
    if not (find_spec("fastapi") and find_spec("psutil")):
        return "NOT MEASURED: it needs `pip install '.[engine]'`", False
    from benchmarks.engine.random_checkpoint import write_random_checkpoint
    from testkit.processes import running

    shape, (prompt, timed), count = scale.served, scale.streamed, scale.requests
    positions = prompt + scale.longest_answer
    bare = count / _bare_step_seconds(device, scale, positions)
    gc.collect()  # our pool makes way
    device.release_unused()
    flags = [
        "--kernels",
        "triton",
        "--dtype",
        "bfloat16",
        "--max-num-seqs",
        count,
        "--capacity-num-seqs",
        count,
    ]
    with TemporaryDirectory() as folder:
        write_random_checkpoint(Path(folder), shape, positions)
        with running("serve", folder, *flags, "--max-num-batched-tokens", scale.budget) as engine:
            prompts = streams.random_prompts(count, prompt, shape.vocab_size)
            seen = streams.stream(engine.url, prompts, tokens_each=timed, max_tokens=scale.longest_answer)
    share = seen.tokens_per_second / bare
    text = f"{seen.tokens_per_second:.0f} tokens/s for {count} streams with penalties and top-p"
    return f"{text}, {share:.0%} of bare greedy steps (target 75%)", share >= 0.75


def _bare_step_seconds(device, scale, positions):
    """The model and its logits, with no host in the way, at the contexts that the streams have midway."""
    model, (prompt, timed), count = (
        RandomModel(scale.served, DTYPE, positions),
        scale.streamed,
        scale.requests,
    )
    decoder, start = (
        TritonDecoder(model.shape, model.weights(device=device.target), device),
        prompt + timed // 2,
    )
    each = start // BLOCK_SIZE + 1
    cache = torch.zeros(count * each, *model.shape.block_shape(BLOCK_SIZE), dtype=DTYPE, device=device.target)
    decoder.capture(cache, count)
    batch = FlatBatch.of(
        [Span([0], start, range(index * each, (index + 1) * each)) for index in range(count)]
    )
    return _seconds(lambda: decoder.logits(decoder.forward(batch, cache)).argmax(1), device, scale)


def _our_tokens_per_second(lengths, device, scale):
    shape, rng = scale.served, random.Random(0)
    model = RandomModel(shape, DTYPE, 2 * scale.lengths[1], normed=True, tied=True)
    rig = Rig(
        model, model.weights(device=device.target), device, scale, Knobs(len(lengths), 8192, 8192, 0.85)
    )
    for prompt, answer in lengths:
        rig.add(rng.choices(range(shape.vocab_size), k=prompt), answer, **streams.SAMPLING)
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


ALL = (
    decode_attention,
    uneven_decode_attention,
    prefill_attention,
    one_sequence_step,
    throughput,
    streams_over_http,
)
