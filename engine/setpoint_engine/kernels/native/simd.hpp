// One vector type, as wide as the instruction set that this file is compiled for.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// A tile is kTileRows x 2 accumulators, which must fit in registers beside two loads and a broadcast.
#if defined(__AVX512F__) || defined(SETPOINT_WIDE_VECTORS)
constexpr int kLanes = 16, kTileRows = 12;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 6;
#else
constexpr int kLanes = 4, kTileRows = 6;
#endif

// The build for CPUs with bfloat16 instructions, which AMX's have too.
#if defined(__AVX512BF16__) || defined(SETPOINT_PAIRED_BFLOAT16)
constexpr bool kPairsBFloat16 = true;
#else
constexpr bool kPairsBFloat16 = false;
#endif

// A prefetch into L1 holds one of its few miss buffers until memory answers.
constexpr int kIntoL2 = 2;

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

template <class To> INLINE To read_as(const void* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

INLINE Vec splat(float value) { return value - Vec{}; }
INLINE Vec to_float(Ints values) { return __builtin_convertvector(values, Vec); }

// Both give `b` if either is NaN.
#if defined(__AVX512F__)
INLINE Vec lesser(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, a, b); }
INLINE Vec greater(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
#elif defined(__AVX2__)
INLINE Vec lesser(Vec a, Vec b) { return _mm256_min_ps(a, b); }
INLINE Vec greater(Vec a, Vec b) { return _mm256_max_ps(a, b); }
#else
INLINE Vec lesser(Vec a, Vec b) { return a < b ? a : b; }
INLINE Vec greater(Vec a, Vec b) { return a > b ? a : b; }
#endif
INLINE Vec clamp(Vec value, Vec low, Vec high) { return lesser(greater(value, low), high); }
INLINE Vec magnitude(Vec value) { return (Vec)((Words)value & 0x7fffffff); }

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits, for magnitudes below 2^22.
INLINE Ints nearest(Vec value) { return (Ints)((Words)(value + 0x1.8p23f) - 0x4b400000); }
INLINE Vec whole(Vec value) { return (value + 0x1.8p23f) - 0x1.8p23f; }

// Of the two bfloat16 in each lane.
INLINE Vec first_of(Words pairs) { return (Vec)(pairs << 16); }
INLINE Vec second_of(Words pairs) { return (Vec)(pairs & 0xffff0000); }

INLINE float widened(BFloat16 value) {
  uint32_t bits = uint32_t(value.bits) << 16;
  return read_as<float>(&bits);
}

// Explicit, so that every tile shape rounds alike and a row's result never depends on its batch.
INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__) && !defined(SETPOINT_WIDE_VECTORS)
  return (Vec)vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + sum;
#endif
}

INLINE Words widen(const void* from) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu16_epi32(read_as<__m256i>(from));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32(read_as<__m128i>(from));
#else
  return __builtin_convertvector(read_as<Halves>(from), Words);
#endif
}

INLINE Ints widen_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepu8_epi32(read_as<__m128i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read_as<int64_t>(from)));
#else
  using Octets = uint8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(read_as<Octets>(from), Ints);
#endif
}

INLINE Vec load(const float* from) { return read_as<Vec>(from); }
INLINE Vec load(const BFloat16* from) { return (Vec)(widen(from) << 16); }
INLINE Vec load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read_as<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read_as<__m128i>(from));
#else
  Words bits = widen(from);
  return (Vec)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
#endif
}

// The first `count` lanes only, for the ragged end of a row.
INLINE Vec load(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
  Vec value{};
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}

INLINE void store(float* to, Vec value, int64_t count = kLanes) {
  if (count >= kLanes) std::memcpy(to, &value, sizeof value);
  else for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

// Narrowing rounds to nearest, ties to even.
INLINE void narrow(float value, float* to) { *to = value; }
INLINE void narrow(float value, BFloat16* to) {
  uint32_t bits = read_as<uint32_t>(&value);
  to->bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
INLINE void narrow(float value, Float16* to) {
  float size = std::min(std::fabs(value), 65504.0f);
  uint32_t bits = read_as<uint32_t>(&size);
  uint32_t half = size < 0x1p-14f ? std::lrint(size * 0x1p24f) : (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  to->bits = half | (std::signbit(value) ? 0x8000 : 0);
}

INLINE void store(BFloat16* to, Vec value) {
#if defined(__AVX512BF16__)
  __m256bh rounded = _mm512_cvtneps_pbh(value);
#else
  Words bits = (Words)value;
  Halves rounded = __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Halves);
#endif
  std::memcpy(to, &rounded, sizeof rounded);
}

template <class T> INLINE void narrow(const float* from, int64_t count, T* to) {
  int64_t at = 0;
  if constexpr (!std::is_same_v<T, Float16>)
    for (; at + kLanes <= count; at += kLanes) store(to + at, load(from + at));
  for (; at < count; ++at) narrow(from[at], to + at);
}

constexpr std::make_index_sequence<kLanes> kEachLane;

template <int Apart, size_t... Lane> INLINE Vec swap_lanes(Vec value, std::index_sequence<Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(value, value, (Lane ^ Apart)...);
#else
  return __builtin_shuffle(value, Ints{int32_t(Lane ^ Apart)...});
#endif
}

template <int Apart = kLanes / 2> INLINE float sum_lanes(Vec value) {
  if constexpr (Apart) return sum_lanes<Apart / 2>(value + swap_lanes<Apart>(value, kEachLane));
  else return value[0];
}

template <int Apart = kLanes / 2> INLINE float max_lane(Vec value) {
  if constexpr (Apart) return max_lane<Apart / 2>(greater(value, swap_lanes<Apart>(value, kEachLane)));
  else return value[0];
}

// e^x as 2^n * e^r with |r| <= ln(2)/2, by Taylor's series. Exactly 0 below -60, so that masked
// scores add nothing and no product goes subnormal, which is slow.
INLINE Vec exponential(Vec x) {
  Vec clamped = lesser(splat(60.0f), greater(splat(-60.0f), x)), n = whole(clamped * 1.44269504f);
  Vec r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), clamped));
  Vec series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = multiply_add(series, r, splat(term));
  Vec power = (Vec)((__builtin_convertvector(n, Ints) + 127) << 23);
  return x < -60.0f ? Vec{} : series * power;
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

// Calls `body` with `rows` as a compile-time constant, so that its accumulators stay in registers.
template <int Rows = kTileRows, class Body> INLINE void with_constant_rows(int64_t rows, Body&& body) {
  if (rows == Rows) body(std::integral_constant<int, Rows>{});
  else if constexpr (Rows > 1) with_constant_rows<Rows - 1>(rows, body);
}
