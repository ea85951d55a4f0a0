"""The native kernels against the reference, on shapes chosen to land on every ragged edge."""

import math
import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from setpoint_engine.kernels.cpu import CpuDecoder
from setpoint_engine.kernels.interface import DecoderShape, FlatBatch, Span
from setpoint_engine.kernels.library import KernelsUnavailableError, load_library
from setpoint_engine.kernels.reference import ReferenceDecoder
from setpoint_engine.kernels.weights import Codes, widened
from setpoint_engine.model.memory.host_blocks import BlockStorage
from testkit.engines.decoders import TOLERANCES, RandomModel, feed_raggedly
from tests.support.products import PackedMatrix

LONGEST = 80


def draw_model(rng, dtype, **features):
    kv_heads, head_dim = rng.choice([1, 2, 3]), rng.choice([2, 10, 16, 64, 96])
    hidden, inner, vocab = rng.randint(8, 70), rng.randint(1, 150), rng.randint(2, 99)
    shape = DecoderShape(vocab, hidden, inner, 2, kv_heads * rng.choice([1, 3, 7]), kv_heads, head_dim, 1e-5)
    if rng.random() < 0.5:
        experts = rng.choice([1, 5, 37])
        # In 16 bits a near tie between two experts may fall either way, so there all are chosen.
        per_token = (
            rng.randint(1, min(experts, 4)) if dtype == torch.float32 else (experts := min(experts, 5))
        )
        shape = replace(shape, experts=experts, experts_per_token=per_token, expert_size=rng.randint(1, 50))
    flags = {name: rng.random() < 0.5 for name in ("biased", "normed", "tied", "unusual")}
    window, seed = rng.choice([None, None, 1, 5, 33]), rng.randrange(1 << 30)
    return RandomModel(shape, dtype, LONGEST, window=window, seed=seed, **flags, **features)


def random_model(rng, dtype):
    model = draw_model(rng, dtype)
    return model.shape, model.weights()


def run(decoder, model, dtype, block_size, sequences, rng):
    """With two adapters beside the base model."""
    for adapter in (1, 2):
        decoder.attach(adapter, model.adapter(adapter, dtype))
    blocks = len(sequences) * math.ceil(LONGEST / block_size)
    cache = BlockStorage(blocks, model.shape.block_shape(block_size), dtype).tensor
    return feed_raggedly(decoder, cache, block_size, sequences, rng, [1, 2, 7, 17, LONGEST], [1, 0, 2, 0, 2])


def rounded(library, quantization, name, matrix):
    """What the kernels should be computing with, in float32."""
    if name.endswith("router"):
        return matrix
    return PackedMatrix(library, [matrix], "int8" if name in ("embedding", "head") else quantization).values


def check_against_the_reference(library, rng, model, tolerance, *, quantization=None):
    shape, block_size = model.shape, rng.choice([1, 3, 8, 16, 32])
    lengths = [1, block_size, block_size + 1, 17, rng.randint(2, LONGEST)]
    sequences = [rng.choices(range(shape.vocab_size), k=length) for length in lengths]

    exact = replace(model, transform=partial(rounded, library, quantization)) if quantization else model
    reference = ReferenceDecoder(shape, exact.weights(torch.float32))
    expected = run(reference, model, torch.float32, block_size, sequences, rng)
    one, other = (
        run(
            CpuDecoder(shape, model.weights(), library, threads, quantization=quantization),
            model,
            model.dtype,
            block_size,
            sequences,
            rng,
        )
        for threads in (1, 3)
    )
    torch.testing.assert_close(one, expected, atol=tolerance, rtol=tolerance)
    assert torch.equal(one, other)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("seed", range(8))
def test_they_match_the_reference_and_never_depend_on_the_batch(library, dtype, seed):
    rng = random.Random(f"{seed}{dtype}")
    check_against_the_reference(library, rng, draw_model(rng, dtype), TOLERANCES[dtype])


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("seed", range(3))
def test_so_do_weights_that_are_rounded_at_load(library, quantization, seed):
    """Activations in 8 bits err about as those in bfloat16 do. test_products.py has the exact check."""
    rng = random.Random(f"{seed}{quantization}")
    model = replace(draw_model(rng, torch.bfloat16), dtype=torch.float32)
    check_against_the_reference(
        library, rng, model, 2 * TOLERANCES[torch.bfloat16], quantization=quantization
    )


@pytest.mark.parametrize(
    ("heads", "block_size", "window", "dtype"),
    [
        (1, 16, None, torch.bfloat16),
        (3, 5, 150, torch.bfloat16),
        (3, 6, 151, torch.bfloat16),
        (3, 5, None, torch.float32),
        (2, 200, 150, torch.float32),
        (1, 8, 300, torch.float16),
    ],
    ids=str,
)
def test_a_long_context_is_the_same_in_any_chunks_on_any_threads(library, heads, block_size, window, dtype):
    shape, length, rng = DecoderShape(9, 8, 8, 1, heads, 1, 32, 1e-5), 530, random.Random(0)
    model, tokens = RandomModel(shape, dtype, length, window=window), rng.choices(range(9), k=length)

    def logits(decoder, dtype, chunk_sizes):
        cache = BlockStorage(math.ceil(length / block_size), shape.block_shape(block_size), dtype).tensor
        return feed_raggedly(decoder, cache, block_size, [tokens], rng, chunk_sizes)

    expected = logits(ReferenceDecoder(shape, model.weights(torch.float32)), torch.float32, [length])
    whole = logits(CpuDecoder(shape, model.weights(), library, 1), dtype, [length])
    torch.testing.assert_close(whole, expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])
    assert torch.equal(
        logits(CpuDecoder(shape, model.weights(), library, 3), dtype, [1, 1, 4, 30, 110]), whole
    )


@pytest.mark.parametrize("codes", Codes, ids=str)
@pytest.mark.parametrize("seed", range(2))
def test_so_do_quantized_weights(library, codes, seed):
    rng = random.Random(f"{seed}{codes}")
    model = replace(draw_model(rng, torch.float32, codes=codes), seed=seed)
    check_against_the_reference(library, rng, model, TOLERANCES[torch.float32])


def test_parts_of_one_product_that_are_quantized_differently_are_widened_and_logged(caplog):
    def widen_keys(name, matrix):
        return widened(matrix, torch.float32) if name == "0.k" else matrix

    rng = random.Random(0)
    model = draw_model(rng, torch.float32, codes=Codes.INT4, transform=widen_keys)
    check_against_the_reference(load_library(), rng, model, TOLERANCES[torch.float32])
    assert "0.q and 0.k and 0.v run as one matrix" in caplog.text and "1.q" not in caplog.text


def test_an_expert_that_no_token_chooses_is_not_read():
    def spoil(name, matrix):
        if name.endswith("router"):  # all tie, and a tie goes to the first
            return torch.zeros_like(matrix)
        return matrix * math.nan if name.startswith("0.2.") else matrix

    shape = DecoderShape(9, 16, 8, 1, 1, 1, 16, 1e-5, experts=3, experts_per_token=2, expert_size=8)
    decoder = CpuDecoder(
        shape, RandomModel(shape, torch.float32, 4, transform=spoil).weights(), load_library(), 2
    )
    cache = BlockStorage(1, shape.block_shape(4), torch.float32).tensor
    assert decoder.forward(FlatBatch.of([Span([1, 2, 3], 0, [0])]), cache).isfinite().all()


def test_a_batch_taller_than_one_band_of_the_matrix_multiply(library):
    rng = random.Random(0)
    shape, weights = random_model(rng, torch.float32)
    hidden = torch.randn(9000, shape.hidden_size)
    expected = ReferenceDecoder(shape, weights).logits(hidden)
    torch.testing.assert_close(CpuDecoder(shape, weights, library, 2).logits(hidden), expected)


@pytest.mark.parametrize("token", [-1, 1000])
def test_a_token_outside_the_vocabulary_never_reaches_native_code(token):
    shape, weights = random_model(random.Random(0), torch.float32)
    with pytest.raises(IndexError):
        CpuDecoder(shape, weights, load_library(), 1).forward(
            FlatBatch.of([Span([token], 0, [0])]), torch.empty(0)
        )


def test_a_missing_library_says_what_it_needs():
    with pytest.raises(KernelsUnavailableError, match="compiler"):
        load_library(["absent"])
