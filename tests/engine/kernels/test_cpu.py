"""The native kernels against the reference, on shapes chosen to land on every ragged edge."""

import math
import random
import subprocess
from dataclasses import replace

import pytest
import torch

from setpoint_engine.kernels.cpu import CpuDecoder
from setpoint_engine.kernels.interface import DecoderShape, FlatBatch, Span
from setpoint_engine.kernels.library import KernelsUnavailableError, Library, load_library, runnable_variants
from setpoint_engine.kernels.packing import round_to_int8
from setpoint_engine.kernels.reference import ReferenceDecoder
from setpoint_engine.model.storage import BlockStorage
from tests.support.decoders import TOLERANCES, RandomModel, feed_raggedly
from tests.support.processes import ROOT

LONGEST = 80
# AVX-512's tile shapes and layouts, in instructions that any CPU has.
EMULATED = {
    "sixteen-lanes": ["-DSETPOINT_WIDE_VECTORS"],
    "paired-bfloat16": ["-DSETPOINT_WIDE_VECTORS", "-DSETPOINT_PAIRED_BFLOAT16"],
}


@pytest.fixture(scope="module", params=[*runnable_variants(), *EMULATED])
def library(request, tmp_path_factory):
    if request.param not in EMULATED:
        return load_library([request.param])
    path = tmp_path_factory.mktemp("native") / "wide.so"
    source = ROOT / "engine/setpoint_engine/kernels/native/decoder.cpp"
    flags = ["-std=c++17", "-O0", "-shared", "-fPIC", "-pthread", "-Wno-psabi", *EMULATED[request.param]]
    subprocess.run(["c++", *flags, source, "-o", path], check=True)
    return Library(request.param, str(path))


def random_model(rng, dtype):
    """The same weights twice: in `dtype`, and widened to float32 for the reference."""
    kv_heads, head_dim = rng.choice([1, 2, 3]), rng.choice([2, 10, 16, 64, 96])
    hidden, inner, vocab = rng.randint(8, 70), rng.randint(1, 150), rng.randint(2, 99)
    shape = DecoderShape(vocab, hidden, inner, 2, kv_heads * rng.choice([1, 3, 7]), kv_heads, head_dim, 1e-5)
    biased, normed, tied, window = *rng.choices([True, False], k=3), rng.choice([None, None, 1, 5, 33])
    model = RandomModel(shape, dtype, LONGEST, biased, normed, tied, window, seed=rng.randrange(1 << 30))
    return shape, model.weights(), model.weights(torch.float32)


def run(decoder, shape, dtype, block_size, sequences, rng):
    storage = BlockStorage(
        len(sequences) * math.ceil(LONGEST / block_size), shape.block_shape(block_size), dtype
    )
    return feed_raggedly(decoder, storage.tensor, block_size, sequences, rng, [1, 2, 7, 17, LONGEST])


def rounded_to_int8(weights, group):
    """What the int8 kernels should be computing with, in float32."""

    def rounded(matrix):
        values, scales = round_to_int8(matrix, group)
        result = (values * scales.float()[..., None]).flatten(1)[:, : matrix.shape[1]]
        assert ((result - matrix).abs() <= matrix.abs().amax(1, keepdim=True) / 250).all()
        return result

    def of(part, *names):
        return replace(part, **{n: rounded(m) for n in names if (m := getattr(part, n)) is not None})

    layers = [of(layer, "qkv", "out", "gate", "up", "down") for layer in weights.layers]
    return replace(of(weights, "embedding", "head"), layers=layers)


@pytest.mark.parametrize(
    ("dtype", "int8"), [*((dtype, False) for dtype in TOLERANCES), (torch.float32, True)], ids=str
)
@pytest.mark.parametrize("seed", range(8))
def test_they_match_the_reference_and_never_depend_on_the_batch(library, dtype, int8, seed):
    rng = random.Random(f"{seed}{dtype}")
    shape, weights, widened = random_model(rng, dtype)
    block_size = rng.choice([1, 3, 8, 16, 32])
    lengths = [1, block_size, block_size + 1, 17, rng.randint(2, LONGEST)]
    sequences = [rng.choices(range(shape.vocab_size), k=length) for length in lengths]

    if int8:  # its activations are rounded to 16 bits
        widened = rounded_to_int8(widened, library.int8_group)
    tolerance = 1e-3 if int8 else TOLERANCES[dtype]
    expected = run(ReferenceDecoder(shape, widened), shape, torch.float32, block_size, sequences, rng)
    one, other = (
        run(CpuDecoder(shape, weights, library, threads, int8=int8), shape, dtype, block_size, sequences, rng)
        for threads in (1, 3)
    )
    torch.testing.assert_close(one, expected, atol=tolerance, rtol=tolerance)
    assert torch.equal(one, other)


def test_a_batch_taller_than_one_band_of_the_matrix_multiply(library):
    rng = random.Random(0)
    shape, weights, _ = random_model(rng, torch.float32)
    hidden = torch.randn(9000, shape.hidden_size)
    expected = ReferenceDecoder(shape, weights).logits(hidden)
    torch.testing.assert_close(CpuDecoder(shape, weights, library, 2).logits(hidden), expected)


def test_int8_passes_on_a_value_that_is_not_finite(library):
    shape, weights, _ = random_model(random.Random(0), torch.float32)
    hidden = torch.ones(3, shape.hidden_size)
    hidden[0, 1], hidden[1] = math.inf, 0
    logits = CpuDecoder(shape, weights, library, 1, int8=True).logits(hidden)
    assert logits[0].isnan().all() and not logits[1].any() and logits[2].isfinite().all()


@pytest.mark.parametrize("token", [-1, 1000])
def test_a_token_outside_the_vocabulary_never_reaches_native_code(token):
    shape, weights, _ = random_model(random.Random(0), torch.float32)
    with pytest.raises(IndexError):
        CpuDecoder(shape, weights, load_library(), 1).forward(
            FlatBatch.of([Span([token], 0, [0])]), torch.empty(0)
        )


def test_a_missing_library_says_what_it_needs():
    with pytest.raises(KernelsUnavailableError, match="compiler"):
        load_library(["absent"])
