"""Each format's product alone, on inputs that it can hold exactly, against PyTorch's in float64."""

import math

import pytest
import torch

from setpoint_engine.kernels.library import Format
from setpoint_engine.kernels.weights import Codes, Quantized, widened
from tests.support.products import PackedMatrix

QUANTIZATIONS = ["int8", "int4"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def whole_numbers(rows, inputs):
    """-1, 0 and 1, times a power of two for each row, which every width of activations holds exactly."""
    return torch.randint(-1, 2, (rows, inputs)) * 2.0 ** torch.randint(-9, 9, (rows, 1))


def assert_multiplies(packed, x, tolerance=1e-5):
    weights, result = packed.values.double(), packed.times(x)
    assert ((result - x.double() @ weights.T).abs() <= tolerance * (x.abs().double() @ weights.abs().T)).all()
    return result


def checkpoint_codes(kind, outputs, group_of):
    span, groups = 16 if kind is Codes.INT4 else 256, int(group_of.max()) + 1
    codes, zeros = (torch.randint(span, (outputs, n), dtype=torch.uint8) for n in (len(group_of), groups))
    return Quantized(kind, codes, torch.randn(outputs, groups), zeros, group_of)


def in_eight_bits(library, rows, inputs):
    """Rows that come through the rounding of activations unchanged, because weights are rounded alike."""
    return PackedMatrix(library, [torch.randn(rows, inputs)], "int8").values


def relative_error(ours, exact):
    return float((ours - exact).norm() / exact.norm())


HEIGHTS = (1, 2, 3, 4, 5, 6, 7, 12, 17, 33)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_height_of_tile_gives_the_same_rows(library, dtype):
    weights = torch.randn(700, 90).to(dtype)[:, 3:74]  # a view, as of a rank's part of a file
    packed, x = PackedMatrix(library, weights.split([695, 5])), torch.randn(37, 71).bfloat16().float()
    assert torch.equal(packed.values, weights.float())
    result = assert_multiplies(packed, x)
    assert all(torch.equal(packed.times(x[:rows]), result[:rows]) for rows in HEIGHTS)


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_so_do_rounded_weights(library, quantization):
    packed, x = PackedMatrix(library, [torch.randn(300, 448)], quantization), in_eight_bits(library, 37, 448)
    result = assert_multiplies(packed, x)
    assert all(torch.equal(packed.times(x[:rows]), result[:rows]) for rows in HEIGHTS)


@pytest.mark.parametrize("quantization", [None, *QUANTIZATIONS])
def test_so_do_rows_too_deep_for_the_cache(library, quantization):
    packed, x = (
        PackedMatrix(library, [torch.randn(33, 9000).bfloat16()], quantization),
        torch.randn(161, 9000),
    )
    result = packed.times(x)
    assert relative_error(result, x @ packed.values.T) < 0.015
    assert torch.equal(packed.times(x[-1:]), result[-1:])


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_the_largest_sums_do_not_overflow(library, quantization):
    x = torch.eye(256)[:3]  # mixing gives every input the largest magnitude
    assert_multiplies(PackedMatrix(library, [torch.cat([x, -x])], quantization), x, tolerance=1e-2)


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_an_outlier_among_the_activations_leaves_the_rest_their_precision(library, quantization):
    packed, x = PackedMatrix(library, [torch.randn(50, 1024)], quantization), torch.randn(3, 1024)
    usual = x @ packed.values.T
    x[:, 7] += 200  # in units of a 127th of this, most of the others would be 0
    assert relative_error(packed.times(x) - 200 * packed.values[:, 7], usual) < 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_int8_errs_by_under_a_hundredth(library, dtype):
    weights = (torch.randn(9, 200) + 1).to(dtype)[:, 3:194]
    assert relative_error(PackedMatrix(library, [weights], "int8").values, weights.float()) < 0.01


@pytest.mark.parametrize("size", [1e-12, 0.02, 1e6])
def test_int4_errs_less_than_a_scale_for_each_block_with_no_zero(library, size):
    blocks = torch.randn(40, 32, 32)
    scales = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8  # as in llama.cpp's Q4_0
    plain = (blocks / scales).round().clamp(-8, 7) * scales
    ours = PackedMatrix(library, [blocks.flatten(1) * size], "int4").values.view_as(blocks) / size
    assert (ours - blocks).square().sum() < 0.85 * (plain - blocks).square().sum()


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
@pytest.mark.parametrize("damage", [math.nan, math.inf])
def test_a_value_that_is_not_finite_is_passed_on_and_zero_stays_zero(library, quantization, damage):
    weights, x = torch.randn(3, 70), torch.randn(3, 70)
    weights[0, 66], weights[1], x[0, 1], x[1] = damage, 0, damage, 0
    result = PackedMatrix(library, [weights], quantization).times(x)
    assert result[0].isnan().all() and result[:, 0].isnan().all()
    assert not result[1, 1:].any() and result[2, 1] == 0 and result[2, 2].isfinite()


@pytest.mark.parametrize(
    ("kind", "expected"), [(Codes.INT4, Format.BLOCK_INT4), (Codes.INT8, Format.BLOCK_INT8)]
)
@pytest.mark.parametrize("is_scattered", [False, True])
def test_a_checkpoints_codes_multiply_as_integers(library, kind, expected, is_scattered):
    stored = checkpoint_codes(kind, 150, (torch.randperm(299) if is_scattered else torch.arange(299)) // 128)
    packed, x = PackedMatrix(library, [stored], rounds_activations=True), whole_numbers(8, 299)
    assert packed.native.format == expected
    torch.testing.assert_close(packed.values, widened(stored, torch.float32))
    assert torch.equal(assert_multiplies(packed, x)[:1], packed.times(x[:1]))


def test_groups_that_are_not_whole_blocks_multiply_as_floats(library):
    stored = checkpoint_codes(Codes.INT4, 5, torch.arange(96) // 48)
    packed = PackedMatrix(library, [stored], rounds_activations=True)
    assert packed.native.format == Format.INT4
    assert_multiplies(packed, torch.randn(2, 96))
