// Products of bfloat16 weights and activations, two inputs to an instruction.
#pragma once
#include "floats.hpp"

// Each lane of `a` and `b` holds two bfloat16: a pair of neighbouring inputs.
INLINE Vec multiply_add_pairs(Words a, Words b, Vec sum) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
  return multiply_add(first_of(a), first_of(b), multiply_add(second_of(a), second_of(b), sum));
#endif
}

// A panel is [pair of inputs, half, lane]. Inputs are padded to a multiple of `Multiple`.
template <int Multiple> struct PairedLayout {
  static constexpr int64_t kStepBytes = 2 * sizeof(Words);

  static int64_t depth(int64_t inputs) { return round_up(inputs, Multiple); }
  static int64_t steps(int64_t inputs) { return depth(inputs) / 2; }
  static int64_t panel_bytes(int64_t inputs) { return steps(inputs) * kStepBytes; }
  static int64_t row_bytes(int64_t inputs) { return padded_row(depth(inputs) * sizeof(BFloat16)); }

  static void prepare(const float* x, int64_t inputs, char* row) {
    BFloat16* out = reinterpret_cast<BFloat16*>(row);
    narrow(x, inputs, out);
    std::fill(out + inputs, out + depth(inputs), BFloat16{});
  }

  static void unpack_row(const Matrix& weight, int64_t row, float* out) {
    const char* pairs = panel_of<PairedLayout>(weight, row / (2 * kLanes)) + 4 * (row % (2 * kLanes));
    for (int64_t k = 0; k < weight.inputs; ++k) out[k] = widened(read_as<BFloat16>(pairs + k / 2 * kStepBytes + k % 2 * 2));
  }

  static void pack(const Matrix& weight, const StoredRows& stored, char* panel) {
    int64_t pairs = weight.inputs / 2;
    transpose<uint32_t>(stored, pairs, panel, [](int row) { return row; });
    std::fill(panel + pairs * kStepBytes, panel + panel_bytes(weight.inputs), 0);
    for (int row = 0; weight.inputs % 2 && row < 2 * kLanes; ++row)
      if (auto from = static_cast<const BFloat16*>(stored.rows[row]))
        std::memcpy(panel + pairs * kStepBytes + 4 * row, from + 2 * pairs, sizeof *from);
  }
};

struct PairedProduct : PairedLayout<2>, StepTiles<PairedProduct> {
  using Operand = Words;

  static INLINE void read(const char* step, Words& left, Words& right) {
    left = read_as<Words>(step), right = read_as<Words>(step + sizeof(Words));
  }
  static INLINE Words broadcast(const char* x) { return read_as<uint32_t>(x) - Words{}; }
  static INLINE Vec accumulate(Words x, Words weights, Vec sum) { return multiply_add_pairs(x, weights, sum); }
  static void settle(const Matrix&, int64_t, const char*, int64_t, Vec (*)[2]) {}
};
