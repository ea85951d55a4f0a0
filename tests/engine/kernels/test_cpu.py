"""The native kernels against the reference, on shapes chosen to land on every ragged edge."""

import math
import random
import subprocess

import pytest
import torch

from setpoint_engine.kernels.cpu import CpuDecoder
from setpoint_engine.kernels.interface import DecoderShape, DecoderWeights, FlatBatch, LayerWeights, Span
from setpoint_engine.kernels.library import KernelsUnavailableError, Library, load_library, runnable_variants
from setpoint_engine.kernels.reference import ReferenceDecoder
from setpoint_engine.model.rope import Rope
from setpoint_engine.model.storage import BlockStorage
from tests.support.processes import ROOT

LONGEST = 80
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


@pytest.fixture(scope="module", params=[*runnable_variants(), "sixteen-lanes"])
def library(request, tmp_path_factory):
    if request.param != "sixteen-lanes":
        return load_library([request.param])
    # AVX-512's tile shapes, in instructions that any CPU has.
    path = tmp_path_factory.mktemp("native") / "wide.so"
    source = ROOT / "engine/setpoint_engine/kernels/native/decoder.cpp"
    flags = ["-std=c++17", "-O0", "-shared", "-fPIC", "-pthread", "-Wno-psabi", "-DSETPOINT_WIDE_VECTORS"]
    subprocess.run(["c++", *flags, source, "-o", path], check=True)
    return Library(request.param, str(path))


def random_model(rng, dtype):
    """The same weights twice: in `dtype`, and widened to float32 for the reference."""
    kv_heads, head_dim = rng.choice([1, 2, 3]), rng.choice([2, 10, 16, 64, 96])
    hidden, inner, vocab = rng.randint(8, 70), rng.randint(1, 70), rng.randint(2, 99)
    shape = DecoderShape(vocab, hidden, inner, 2, kv_heads * rng.choice([1, 3, 7]), kv_heads, head_dim, 1e-5)
    biased, normed, tied, window = *rng.choices([True, False], k=3), rng.choice([None, None, 1, 5, 33])
    seed, width = rng.randrange(1 << 30), shape.num_heads * head_dim

    def weights(widened):
        torch.manual_seed(seed)

        def draw(*size, present=True):
            values = torch.randn(size) / math.sqrt(size[-1]) if len(size) == 2 else 0.5 + torch.rand(size)
            return values.to(dtype).to(widened) if present else None

        layers = [
            LayerWeights(
                *(draw(hidden), draw(width + 2 * kv_heads * head_dim, hidden), draw(hidden, width)),
                *(draw(hidden), draw(inner, hidden), draw(inner, hidden), draw(hidden, inner)),
                *(draw(width + 2 * kv_heads * head_dim, present=biased), draw(hidden, present=biased)),
                *(draw(head_dim, present=normed), draw(head_dim, present=normed), window),
            )
            for _ in range(shape.num_layers)
        ]
        rotations = Rope().rotations(head_dim=head_dim, positions=LONGEST, default_theta=1e4)
        return DecoderWeights(
            draw(vocab, hidden), layers, draw(hidden), draw(vocab, hidden, present=not tied), rotations
        )

    return shape, weights(dtype), weights(torch.float32)


def run(decoder, shape, dtype, block_size, sequences, rng):
    """Feeds the sequences in random mixed batches, over scattered blocks of NaN. Returns every logit."""
    per_sequence = math.ceil(LONGEST / block_size)
    blocks = rng.sample(range(len(sequences) * per_sequence), len(sequences) * per_sequence)
    storage = BlockStorage(len(blocks), shape.block_shape(block_size), dtype)
    storage.tensor.fill_(math.nan)
    logits = [[] for _ in sequences]
    while unfinished := [index for index, tokens in enumerate(sequences) if len(logits[index]) < len(tokens)]:
        spans = {}
        for index in rng.sample(unfinished, rng.randint(1, len(unfinished))):
            start, table = len(logits[index]), blocks[index * per_sequence : (index + 1) * per_sequence]
            spans[index] = Span(
                sequences[index][start : start + rng.choice([1, 2, 7, 17, LONGEST])], start, table
            )
        rows = decoder.logits(decoder.forward(FlatBatch.of(list(spans.values())), storage.tensor))
        for index, part in zip(spans, rows.split([len(span.tokens) for span in spans.values()]), strict=True):
            logits[index] += part
    return torch.stack([row for rows in logits for row in rows])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("seed", range(8))
def test_they_match_the_reference_and_never_depend_on_the_batch(library, dtype, seed):
    rng = random.Random(f"{seed}{dtype}")
    shape, weights, widened = random_model(rng, dtype)
    block_size = rng.choice([1, 3, 8, 16, 32])
    lengths = [1, block_size, block_size + 1, 17, rng.randint(2, LONGEST)]
    sequences = [rng.choices(range(shape.vocab_size), k=length) for length in lengths]

    expected = run(ReferenceDecoder(shape, widened), shape, torch.float32, block_size, sequences, rng)
    one, other = (
        run(CpuDecoder(shape, weights, library, threads), shape, dtype, block_size, sequences, rng)
        for threads in (1, 3)
    )
    torch.testing.assert_close(one, expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])
    assert torch.equal(one, other)


def test_a_batch_taller_than_one_band_of_the_matrix_multiply(library):
    rng = random.Random(0)
    shape, weights, _ = random_model(rng, torch.float32)
    hidden = torch.randn(9000, shape.hidden_size)
    expected = ReferenceDecoder(shape, weights).logits(hidden)
    torch.testing.assert_close(CpuDecoder(shape, weights, library, 2).logits(hidden), expected)


def test_a_missing_library_says_what_it_needs():
    with pytest.raises(KernelsUnavailableError, match="compiler"):
        load_library(["absent"])
