// Rounds rows of floats to 8 bits, and blocks of weights to 4.
#pragma once
#include "dots.hpp"
#include "hadamard.hpp"
#include "product.hpp"

// Mixes a row, which is padded with zeros to `depth`. Its values are then at most 127 of the unit that is returned.
// That is NaN if one of them isn't finite.
template <class T> NOINLINE float mix_row(const T* from, int64_t count, int64_t depth, float* to) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) store(to + at, load(from + at));
  if (at < depth) {
    T last[kLanes] = {};
    if (at < count) std::memcpy(last, from + at, (count - at) * sizeof(T));
    std::fill(to + at, to + depth, 0.0f), store(to + at, load(last));
  }
  mix_inputs<false>(to, depth);
  Ints peaks{};  // as integers, NaN is the largest
  for (at = 0; at < depth; at += kLanes) {
    Ints bits = (Ints)magnitude(load(to + at));
    peaks = bits > peaks ? bits : peaks;
  }
  return max_lane((Vec)peaks) / 127 + sum_lanes((Vec)peaks * 0.0f);
}

inline float mix_stored_row(const StoredRows& stored, int row, int64_t inputs, int64_t depth, float* to) {
  const void* from = stored.rows[row];
  if (!from) inputs = 0;
  return stored.format == kBFloat16  ? mix_row(static_cast<const BFloat16*>(from), inputs, depth, to)
         : stored.format == kFloat16 ? mix_row(static_cast<const Float16*>(from), inputs, depth, to)
                                     : mix_row(static_cast<const float*>(from), inputs, depth, to);
}

INLINE float inverse_of(float unit) { return unit > 1e-30f ? 1 / unit : 0; }

// Returns the integers' sum.
template <class Integer> INLINE int32_t round_row(const float* from, int64_t count, float inverse, Integer* __restrict to) {
  int32_t sum = 0;
  for (int64_t at = 0; at < count; ++at) {
    float shifted = from[at] * inverse + 0x1.8p23f;  // as in `nearest`
    int32_t value = read_as<uint32_t>(&shifted) - 0x4b400000;
    to[at] = value, sum += value;
  }
  return sum;
}

// The sixteen values that a block's codes stand for, in each lane: code * step - offset. All fit a signed byte, so
// that a row's sum stays one integer (as in Lin et al., QServe, 2024). A byte holds the step, from 1 to 16, and the
// code that means zero, from 4 to 11.5.
struct Grid {
  Words step, offset;

  static INLINE Grid of(Words bits) {
    Words step = (bits & 15) + 1;
    return {step, (Words)((UnsignedShorts)step * (UnsignedShorts)((bits >> 4 & 15) + 8)) >> 1};
  }

  // Where weights lie among the codes.
  struct Rounder {
    Vec inverse, zero;

    INLINE Vec position(Vec weight) const { return multiply_add(weight, inverse, zero); }
    static INLINE Vec code(Vec position) { return whole(clamp(position, Vec{}, splat(15))); }
  };
  INLINE Rounder rounder() const { return {1 / to_float((Ints)step), to_float((Ints)offset) / to_float((Ints)step)}; }

  // The bits of the grid with the least squared error, of those that about span the weights.
  NOINLINE static Words fit(const Vec* weights) {
    Vec low{}, high{}, least = splat(INFINITY);
    for (int k = 0; k < Nibbles::kBlock; ++k) low = lesser(weights[k], low), high = greater(weights[k], high);
    Words best{};
    for (float change : {-1.0f, 0.0f, 1.0f}) {
      Vec step = whole(clamp((high - low) / 15.5f + change, splat(1), splat(16)));
      // In half steps. The limits keep the grid's ends within a byte.
      Vec fewest = greater(whole(30.499f - 254 / step), splat(8)), most = lesser(whole(256 / step - 0.499f), splat(23));
      for (float side : {-0.5f, 0.5f}) {
        Vec zero = clamp(whole(15 + side - (high + low) / step), fewest, most), errors[2] = {};
        Words bits = (Words)((nearest(step) - 1) | (nearest(zero) - 8) << 4);
        Rounder rounder = of(bits).rounder();
        UNROLLED for (int k = 0; k < Nibbles::kBlock; ++k) {
          Vec position = rounder.position(weights[k]), miss = position - Rounder::code(position);
          errors[k % 2] = multiply_add(miss, miss, errors[k % 2]);
        }
        Vec error = (errors[0] + errors[1]) * step * step;
        best = error < least ? bits : best, least = lesser(error, least);
      }
    }
    return best;
  }
};
