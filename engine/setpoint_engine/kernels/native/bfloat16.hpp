// Products of bfloat16 weights and activations, two inputs to an instruction.
#pragma once
#include <memory>

#include "linear.hpp"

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

class PairedProduct {
 public:
  static constexpr int64_t kInputBytes = sizeof(BFloat16), kStepBytes = 2 * sizeof(Words);

  PairedProduct(ThreadPool& pool, const Linear& weight, const float* x, int64_t rows)
      : weight_(weight), width_(2 * ceil_div(weight.inputs, 2)), x_(new BFloat16[rows * width_]) {
    for_each_row(pool, rows, [&](int64_t row) {
      const int64_t inputs = weight.inputs;
      BFloat16* out = x_.get() + row * width_;
      out[width_ - 1] = {};
      for (int64_t k = 0; k < inputs; ++k) narrow(x[row * inputs + k], out + k);
    });
  }

  int64_t steps() const { return width_ / 2; }

  static void unpack_row(const Linear& weight, int64_t row, float* out) {
    int64_t panel = row / (2 * kLanes), lane = row % (2 * kLanes);
    auto weights = static_cast<const BFloat16*>(weight.panels) + panel * ceil_div(weight.inputs, 2) * 4 * kLanes;
    for (int64_t k = 0; k < weight.inputs; ++k) {
      uint32_t bits = uint32_t(weights[k / 2 * 4 * kLanes + 2 * lane + k % 2].bits) << 16;
      out[k] = read_as<float>(&bits);
    }
  }

  template <int Rows>
  __attribute__((noinline)) void tile(int64_t panel, int64_t first, Prefetch ahead, Vec (*result)[2]) const {
    const char* weights = static_cast<const char*>(weight_.panels) + panel * steps() * kStepBytes;
    const int64_t width = width_;
    const BFloat16* x = x_.get() + first * width;
    Vec sums[Rows][2] = {};
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < width; k += 2, weights += kStepBytes) {
      __builtin_prefetch(ahead.at + ahead.stride / 2);  // a step reads two cache lines
      ahead.next();
      Words left = read_as<Words>(weights), right = read_as<Words>(weights + sizeof(Words));
      UNROLLED for (int row = 0; row < Rows; ++row) {
        Words value = read_as<uint32_t>(x + row * width + k) - Words{};
        sums[row][0] = multiply_add_pairs(value, left, sums[row][0]);
        sums[row][1] = multiply_add_pairs(value, right, sums[row][1]);
      }
    }
    UNROLLED for (int row = 0; row < Rows; ++row) result[row][0] = sums[row][0], result[row][1] = sums[row][1];
  }

 private:
  const Linear& weight_;
  int64_t width_;
  std::unique_ptr<BFloat16[]> x_;
};
