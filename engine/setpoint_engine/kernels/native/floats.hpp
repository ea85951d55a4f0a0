// Products with float weights.
#pragma once
#include "product.hpp"

// Writes [count, 2 * kLanes] elements, putting each stored row where `place` says.
template <class Element, class Place> void transpose(const StoredRows& stored, int64_t count, char* panel, Place place) {
  constexpr int64_t kAtOnce = 64, kSize = sizeof(Element);  // what is being written stays in L1
  static constexpr Element kPadding[kAtOnce] = {};
  for (int64_t first = 0; first < count; first += kAtOnce)
    for (int row = 0; row < 2 * kLanes; ++row) {
      const char* from = stored.rows[row] ? (const char*)stored.rows[row] + first * kSize : (const char*)kPadding;
      char* to = panel + (first * 2 * kLanes + place(row)) * kSize;
      __builtin_prefetch(from + 2 * kAtOnce * kSize), __builtin_prefetch(from + 2 * kAtOnce * kSize + 64);
      _Pragma("GCC unroll 8") for (int64_t k = 0, end = std::min(kAtOnce, count - first); k < end; ++k)
        std::memcpy(to + k * 2 * kLanes * kSize, from + k * kSize, kSize);
    }
}

// The tiles of a product whose every step takes four bytes of each row, and two operands from the panel.
template <class P> struct StepTiles {
  static constexpr int kRows = kTileRows;

  static constexpr int streams(int rows) { return streams_for(rows); }

  template <int Rows, int Panels>
  NOINLINE static void tile(const Matrix& weight, int64_t panel, int64_t apart, const char* x, Prefetch ahead,
                            Vec (*result)[2]) {
    constexpr int kStepsPerTurn = std::max<int>(2, 64 / P::kStepBytes);
    const int64_t stride = P::row_bytes(weight.inputs), bytes = P::panel_bytes(weight.inputs);
    const char *weights = panel_of<P>(weight, panel), *const rows = x;
    Vec sums[Panels * Rows][2] = {};
    auto step = [&]() __attribute__((always_inline)) {
      UNROLLED for (int each = 0; each < Panels; ++each) {
        typename P::Operand left, right;
        P::read(weights + each * apart * bytes, left, right);
        UNROLLED for (int row = 0; row < Rows; ++row) {
          auto value = P::broadcast(x + row * stride);
          sums[each * Rows + row][0] = P::accumulate(value, left, sums[each * Rows + row][0]);
          sums[each * Rows + row][1] = P::accumulate(value, right, sums[each * Rows + row][1]);
        }
      }
      x += 4, weights += P::kStepBytes;
    };
    int64_t left = P::steps(weight.inputs);
    for (; left >= kStepsPerTurn; left -= kStepsPerTurn) {
      ahead.next<kStepsPerTurn * P::kStepBytes, Panels>(apart * bytes);
      UNROLLED for (int turn = 0; turn < kStepsPerTurn; ++turn) step();
    }
    _Pragma("GCC unroll 1") for (; left; --left) step();
    UNROLLED for (int row = 0; row < Panels * Rows; ++row) result[row][0] = sums[row][0], result[row][1] = sums[row][1];
    for (int each = 0; each < Panels; ++each) P::settle(weight, panel + each * apart, rows, Rows, result + each * Rows);
  }
};

// Each kind of product has its own form for a row of activations, which `prepare` writes.
struct FloatRows {
  static int64_t row_bytes(int64_t inputs) { return padded_row(inputs * sizeof(float)); }
  static void prepare(const float* x, int64_t inputs, char* row) { std::memcpy(row, x, inputs * sizeof(float)); }
};

// Float32 activations times weights that are stored as T: [input, half, lane]. In bfloat16 the halves are
// interleaved, so that widening takes one shift and one mask.
template <class T> struct FloatProduct : FloatRows, StepTiles<FloatProduct<T>> {
  using Operand = Vec;
  static constexpr bool kInterleaves = std::is_same_v<T, BFloat16>;
  static constexpr int64_t kStepBytes = 2 * kLanes * sizeof(T);

  static int64_t steps(int64_t inputs) { return inputs; }
  static int64_t panel_bytes(int64_t inputs) { return inputs * kStepBytes; }

  static void pack(const Matrix& weight, const StoredRows& stored, char* panel) {
    auto place = [](int row) { return kInterleaves ? row % kLanes * 2 + row / kLanes : row; };
    transpose<T>(stored, weight.inputs, panel, place);
  }

  static void unpack_row(const Matrix& weight, int64_t row, float* out) {
    const char* step = static_cast<const char*>(weight.panels) + row / (2 * kLanes) * weight.inputs * kStepBytes;
    for (int64_t k = 0; k < weight.inputs; ++k, step += kStepBytes) {
      Vec halves[2];
      read(step, halves[0], halves[1]);
      out[k] = halves[row / kLanes % 2][row % kLanes];
    }
  }

  static INLINE void read(const char* step, Vec& left, Vec& right) {
    if constexpr (kInterleaves) {
      Words pairs = read_as<Words>(step);
      left = first_of(pairs), right = second_of(pairs);
    } else {
      left = load(reinterpret_cast<const T*>(step)), right = load(reinterpret_cast<const T*>(step) + kLanes);
    }
  }
  static INLINE Vec broadcast(const char* x) { return splat(read_as<float>(x)); }
  static INLINE Vec accumulate(Vec x, Vec weights, Vec sum) { return multiply_add(x, weights, sum); }
  static void settle(const Matrix&, int64_t, const char*, int64_t, Vec (*)[2]) {}
};
