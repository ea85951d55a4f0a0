// Products with weights that were rounded to int8 at load, each group of a row's inputs having its own scale.
//
// Activations are rounded to 16 bits, not 8. Without VNNI that multiplies just as fast, it keeps their
// outliers, and sums are exact integers, so every instruction set and tile shape gives the same ones.
#pragma once
#include "product.hpp"

constexpr int64_t kGroup = 64;  // a group's sum, at most 2^7 * 2^15 * 2^6, can't overflow.

// Each lane of these holds two int16: a pair of neighbouring inputs.
INLINE Ints widen_pairs(const int8_t* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi16(read_as<__m256i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi16(read_as<__m128i>(from));
#else
  using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
  return (Ints) __builtin_convertvector(read_as<Bytes>(from), Shorts);
#endif
}

INLINE Ints multiply_add_pairs(Ints a, Ints b, Ints sum) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
#if defined(__AVX512F__)
  sum += (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#else
  sum += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#endif
  asm("" : "+v"(sum));  // or the compiler does all a tile's multiplies first, and spills them
  return sum;
#else
  auto low = [](Ints pairs) { return (Ints)((Words)pairs << 16) >> 16; };
  return sum + low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}

// A prepared row is its int16 values, in whole groups, and then their scale.
struct Int8Product {
  static constexpr int64_t kStepBytes = 4 * kLanes;

  static int64_t steps(int64_t inputs) { return ceil_div(inputs, kGroup) * kGroup / 2; }
  static int64_t row_bytes(int64_t inputs) { return padded_row(4 * steps(inputs) + sizeof(float)); }

  static void prepare(const float* x, int64_t inputs, char* row) {
    Vec peaks{}, zeros{};  // `zeros` turns NaN on a value that isn't finite, and so then does the result
    for (int64_t i = 0; i < inputs; i += kLanes) {
      Vec magnitude = (Vec)((Words)load(x + i, inputs - i) & 0x7fffffff);
      peaks = magnitude > peaks ? magnitude : peaks;
      zeros += magnitude * 0.0f;
    }
    float scale = std::max(max_lane(peaks), 1e-30f) / 32767, inverse = 1 / scale;
    int16_t *out = reinterpret_cast<int16_t*>(row), *end = out + 2 * steps(inputs);
    for (int64_t i = 0; i < inputs; ++i) {
      float shifted = x[i] * inverse + 0x1.8p23f;  // leaves the nearest integer in the low bits
      out[i] = int16_t(read_as<int32_t>(&shifted));
    }
    std::fill(out + inputs, end, 0);
    scale += sum_lanes(zeros);
    std::memcpy(end, &scale, sizeof scale);
  }

  static void unpack_row(const Matrix& weight, int64_t row, float* out) {
    int64_t panel = row / (2 * kLanes), lane = row % (2 * kLanes);
    auto weights = static_cast<const int8_t*>(weight.panels) + panel * steps(weight.inputs) * kStepBytes;
    auto scales = static_cast<const BFloat16*>(weight.scales) + panel * weight.groups * 2 * kLanes;
    for (int64_t k = 0; k < weight.inputs; ++k) {
      uint32_t scale = uint32_t(scales[k / kGroup * 2 * kLanes + lane].bits) << 16;
      out[k] = weights[k / 2 * kStepBytes + 2 * lane + k % 2] * read_as<float>(&scale);
    }
  }

  template <int Rows>
  NOINLINE static void tile(const Matrix& weight, int64_t panel, const char* x, Prefetch ahead, Vec (*result)[2]) {
    const int64_t pairs = steps(weight.inputs), stride = row_bytes(weight.inputs);
    auto weights = static_cast<const int8_t*>(weight.panels) + panel * pairs * kStepBytes;
    auto scales = static_cast<const BFloat16*>(weight.scales) + panel * weight.groups * 2 * kLanes;
    UNROLLED for (int row = 0; row < Rows; ++row) result[row][0] = result[row][1] = Vec{};
    for (const char* end = x + 4 * pairs; x < end; scales += 2 * kLanes) {
      Ints sums[Rows][2] = {};
      __builtin_prefetch(scales + 16 * kLanes);
      _Pragma("GCC unroll 2") for (int pair = 0; pair < kGroup / 2; ++pair, x += 4, weights += kStepBytes) {
        ahead.next();
        Ints left = widen_pairs(weights), right = widen_pairs(weights + 2 * kLanes);
        UNROLLED for (int row = 0; row < Rows; ++row) {
          Ints value = read_as<int32_t>(x + row * stride) - Ints{};
          sums[row][0] = multiply_add_pairs(value, left, sums[row][0]);
          sums[row][1] = multiply_add_pairs(value, right, sums[row][1]);
        }
      }
      UNROLLED for (int half = 0; half < 2; ++half) {
        Vec scale = load(scales + half * kLanes);
        UNROLLED for (int row = 0; row < Rows; ++row)
          result[row][half] = multiply_add(__builtin_convertvector(sums[row][half], Vec), scale, result[row][half]);
      }
    }
    UNROLLED for (int row = 0; row < Rows; ++row) {
      float scale = read_as<float>(x + row * stride);
      result[row][0] *= scale, result[row][1] *= scale;
    }
  }
};
