// Integer dot products within each lane: all that differs between instruction sets in the integer products.
#pragma once
#include "simd.hpp"

#if defined(__AVX512VNNI__) || defined(SETPOINT_DOTS_BYTES)
constexpr bool kDotsBytes = true;
#else
constexpr bool kDotsBytes = false;
#endif

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

// Or the compiler does all a tile's multiplies first, and spills them.
INLINE Ints in_turn(Ints sum) {
#if defined(__AVX2__)
  asm("" : "+v"(sum));
#endif
  return sum;
}

// Four unsigned bytes times four signed ones, added to an int32.
INLINE Ints add_byte_quads(Words codes, Words x, Ints sum) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)x);
#else
  for (int shift = 0; shift < 32; shift += 8) sum += (Ints)(codes >> shift & 255) * ((Ints)(x << (24 - shift)) >> 24);
  return sum;
#endif
}

// Two unsigned bytes times two signed ones, added to an int16. The caller rules out overflow.
INLINE Ints add_byte_pairs(Words codes, Words x, Ints sum) {
#if defined(__AVX512F__)
  Shorts products = (Shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x);
#elif defined(__AVX2__)
  Shorts products = (Shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x);
#else
  Shorts products = (Shorts)((UnsignedShorts)codes & 255) * ((Shorts)((UnsignedShorts)x << 8) >> 8) +
                    (Shorts)((UnsignedShorts)codes >> 8) * ((Shorts)x >> 8);
#endif
  return in_turn((Ints)((Shorts)sum + products));
}

// Two int16 times two int16, as an int32.
INLINE Ints dot_short_pairs(Words a, Words b) {
#if defined(__AVX512F__)
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  return ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16) + ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
}

// Codes are unsigned, and a lane's word holds several inputs of one output. A word is multiplied in parts,
// each by the next four bytes of a row of activations.
struct Nibbles {
  using Input = int8_t;
  static constexpr int kBlock = 32;  // half of a block's sum, at most 15 * 127 * 16, fits an int16
  static constexpr int kPerWord = 8, kParts = 2, kLargest = 15;

  static constexpr int shift(int input) { return input % 4 * 8 + input / 4 % 2 * 4; }
  static constexpr int place(int input) { return input; }
  static INLINE Words part(Words word, int part) { return word >> 4 * part & 0x0f0f0f0f; }
  static INLINE Ints add(Words codes, Words x, Ints sum) {
    return kDotsBytes ? add_byte_quads(codes, x, sum) : add_byte_pairs(codes, x, sum);
  }
  static INLINE Ints total(Ints sum) { return kDotsBytes ? sum : dot_short_pairs((Words)sum, 0x10001 - Words{}); }
};

// Without VNNI, products of whole bytes would overflow an int16. Activations then keep 16 bits, which is as fast
// as any way round that.
struct Bytes {
  using Input = std::conditional_t<kDotsBytes, int8_t, int16_t>;
  static constexpr int kBlock = 64;  // a block's sum, at most 2^8 * 2^15 * 2^6, fits an int32
  static constexpr int kPerWord = 4, kParts = kDotsBytes ? 1 : 2, kLargest = 255;

  static constexpr int shift(int input) { return input % 4 * 8; }
  // In two parts, a word's even inputs come first.
  static constexpr int place(int input) { return kDotsBytes ? input : input / 4 * 4 + input % 2 * 2 + input / 2 % 2; }
  static INLINE Words part(Words word, int part) {
    return kDotsBytes ? word : part ? (Words)((UnsignedShorts)word >> 8) : word & 0x00ff00ff;
  }
  static INLINE Ints add(Words codes, Words x, Ints sum) {
    return kDotsBytes ? add_byte_quads(codes, x, sum) : in_turn(sum + dot_short_pairs(codes, x));
  }
  static INLINE Ints total(Ints sum) { return sum; }
};
