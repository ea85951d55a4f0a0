// An orthogonal mixing of inputs. Done to both weights and activations, it leaves their product as it was, and
// spreads each outlier so thin that one scale serves a whole row (Ashkboos et al., QuaRot, 2024).
#pragma once
#include "simd.hpp"

constexpr int kLeastMixed = 64, kMostMixed = 256;

// Inputs are flipped by these first, or a run of like values would be gathered into one.
struct Signs {
  float values[kMostMixed] = {};
  constexpr Signs() {
    uint64_t state = 1;
    for (float& value : values) value = (state = state * 6364136223846793005u + 1442695040888963407u) >> 63 ? -1 : 1;
  }
};
constexpr Signs kSigns;

template <int Apart, size_t... Lane> INLINE Vec butterflies(Vec value, std::index_sequence<Lane...> lanes) {
  value = multiply_add(value, Vec{(Lane & Apart ? -1.0f : 1.0f)...}, swap_lanes<Apart>(value, lanes));
  if constexpr (Apart > 1) return butterflies<Apart / 2>(value, lanes);
  return value;
}

// In place. `Undo` gives the inverse.
template <bool Undo, int Size = kMostMixed> NOINLINE void mix_inputs(float* x, int64_t count) {
  constexpr int kVectors = Size / kLanes;
  const float unit = 1 / std::sqrt(float(Size));
  for (; count >= Size; count -= Size, x += Size) {
    Vec values[kVectors];
    UNROLLED for (int i = 0; i < kVectors; ++i) {
      Vec value = load(x + i * kLanes);
      values[i] = butterflies<kLanes / 2>(Undo ? value : value * load(kSigns.values + i * kLanes), kEachLane);
    }
    UNROLLED for (int stage = 0; stage < __builtin_ctz(kVectors); ++stage)
      UNROLLED for (int i = 0; i < kVectors; ++i)
        if (int other = i | 1 << stage; other != i) {
          Vec sum = values[i] + values[other];
          values[other] = values[i] - values[other], values[i] = sum;
        }
    UNROLLED for (int i = 0; i < kVectors; ++i)
      store(x + i * kLanes, (Undo ? values[i] * load(kSigns.values + i * kLanes) : values[i]) * unit);
  }
  if constexpr (Size > kLeastMixed) mix_inputs<Undo, Size / 2>(x, count);
}
