// The two arithmetics of attention. Both multiply lines of KV (a dimension of keys, or a slot of values) by factors
// (queries, or weights), and sum in float32.
#pragma once
#include "bfloat16.hpp"

struct FloatMath {
  using Factor = float;
  using Operand = Vec;
  using Staged = float;
  static constexpr int kLines = 1;  // that one step takes

  template <class T> static INLINE Vec read(const T* line, int64_t) { return load(line); }
  static INLINE Vec first_line(Vec operand) { return operand; }
  static INLINE Vec broadcast(const float* factor) { return splat(*factor); }
  static INLINE Vec accumulate(Vec factor, Vec operand, Vec sum) { return multiply_add(factor, operand, sum); }
  static INLINE Vec weigh(Vec score) { return exponential(score); }
};

// An element of two lines that are interleaved.
struct Interleaved { uint16_t bits; };
template <class T> constexpr int kColumnWidth = std::is_same_v<T, Interleaved> ? 2 : 1;

// Factors are rounded to bfloat16, as Transformers does, and an instruction takes two lines.
struct PairedMath {
  using Factor = BFloat16;
  using Operand = Words;
  using Staged = Interleaved;
  static constexpr int kLines = 2;

  static INLINE Words read(const Interleaved* lines, int64_t) { return read_as<Words>(lines); }
  static INLINE Words read(const BFloat16* line, int64_t apart) {
#if defined(__AVX512BF16__)
    constexpr Words kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Words)_mm512_permutex2var_epi16(_mm512_castsi256_si512(read_as<__m256i>(line)),
                                            (__m512i)(kLane | (kLane + 32) << 16),
                                            _mm512_castsi256_si512(read_as<__m256i>(line + apart)));
#else
    return widen(line) | widen(line + apart) << 16;
#endif
  }
  static INLINE Words first_line(Words operand) { return operand & 0xffff; }
  static INLINE Words broadcast(const BFloat16* factors) { return read_as<uint32_t>(factors) - Words{}; }
  static INLINE Vec accumulate(Words factors, Words operand, Vec sum) { return multiply_add_pairs(factors, operand, sum); }

  // e^x for x <= 0, within a part in 10,000, which a bfloat16 can't tell. Exactly 0 below -60.
  static INLINE Vec weigh(Vec x) {
    Vec shifted = multiply_add(x, splat(1.44269504f), splat(0x1.8p23f));
    Vec rest = multiply_add(x, splat(1.44269504f), 0x1.8p23f - shifted), series = splat(0.0551717f);
    for (float term : {0.2426111f, 0.6932610f, 0.9999281f}) series = multiply_add(series, rest, splat(term));
    return x < -60.0f ? Vec{} : series * (Vec)(((Words)shifted + 127) << 23);
  }
};
