// Products of bfloat16 weights and activations, two inputs to an instruction.
#pragma once
#include "product.hpp"

#if defined(__AVX512BF16__) || defined(SETPOINT_PAIRED_BFLOAT16)
constexpr bool kPairsBFloat16 = true;
#else
constexpr bool kPairsBFloat16 = false;
#endif

// Each lane of `a` and `b` holds two bfloat16: a pair of neighbouring inputs.
INLINE Vec multiply_add_pairs(Words a, Words b, Vec sum) {
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
  sum = multiply_add((Vec)(a & 0xffff0000), (Vec)(b & 0xffff0000), sum);
  return multiply_add((Vec)(a << 16), (Vec)(b << 16), sum);
#endif
}

struct PairedProduct {
  static constexpr int64_t kStepBytes = 2 * sizeof(Words);

  static int64_t steps(int64_t inputs) { return ceil_div(inputs, 2); }
  static int64_t row_bytes(int64_t inputs) { return padded_row(steps(inputs) * 2 * sizeof(BFloat16)); }

  static void prepare(const float* x, int64_t inputs, char* row) {
    BFloat16* out = reinterpret_cast<BFloat16*>(row);
    int64_t k = 0;
#if defined(__AVX512BF16__)
    for (; k + kLanes <= inputs; k += kLanes) {
      __m256bh rounded = _mm512_cvtneps_pbh(load(x + k));
      std::memcpy(out + k, &rounded, sizeof rounded);
    }
#endif
    for (; k < inputs; ++k) narrow(x[k], out + k);
    if (inputs % 2) out[inputs] = {};
  }

  static void unpack_row(const Matrix& weight, int64_t row, float* out) {
    int64_t panel = row / (2 * kLanes), lane = row % (2 * kLanes);
    auto weights = static_cast<const BFloat16*>(weight.panels) + panel * ceil_div(weight.inputs, 2) * 4 * kLanes;
    for (int64_t k = 0; k < weight.inputs; ++k) {
      uint32_t bits = uint32_t(weights[k / 2 * 4 * kLanes + 2 * lane + k % 2].bits) << 16;
      out[k] = read_as<float>(&bits);
    }
  }

  template <int Rows>
  NOINLINE static void tile(const Matrix& weight, int64_t panel, const char* x, Prefetch ahead, Vec (*result)[2]) {
    const int64_t pairs = steps(weight.inputs), stride = row_bytes(weight.inputs);
    const char* weights = static_cast<const char*>(weight.panels) + panel * pairs * kStepBytes;
    Vec sums[Rows][2] = {};
    _Pragma("GCC unroll 2") for (int64_t pair = 0; pair < pairs; ++pair, x += 4, weights += kStepBytes) {
      __builtin_prefetch(ahead.at + ahead.stride / 2);  // a step reads two cache lines
      ahead.next();
      Words left = read_as<Words>(weights), right = read_as<Words>(weights + sizeof(Words));
      UNROLLED for (int row = 0; row < Rows; ++row) {
        Words value = read_as<uint32_t>(x + row * stride) - Words{};
        sums[row][0] = multiply_add_pairs(value, left, sums[row][0]);
        sums[row][1] = multiply_add_pairs(value, right, sums[row][1]);
      }
    }
    UNROLLED for (int row = 0; row < Rows; ++row) result[row][0] = sums[row][0], result[row][1] = sums[row][1];
  }
};
