// Products of a checkpoint's 4-bit or 8-bit codes with activations that are rounded to integers.
//
// Inputs come in blocks, each with its own scale on both sides, so an outlier coarsens only its neighbours.
// A block's sum is an exact integer, and so the same in every tile shape.
#pragma once
#include <limits>

#include "dots.hpp"
#include "product.hpp"

// A panel is a run of blocks, each [word, half, lane]. The checkpoint's groups are whole blocks.
template <class Codes> struct BlockProduct {
  using Input = typename Codes::Input;
  static constexpr int kRows = 6;  // each has sums in integers, and totals in floats
  static constexpr int kBlock = Codes::kBlock, kWords = kBlock / Codes::kPerWord;
  static constexpr int64_t kBlockBytes = kWords * 2 * sizeof(Words);

  struct Activations {
    Input values[kBlock];
    float scale;
    float correction;  // for each output's scale * zero
  };

  static constexpr int streams(int rows) { return streams_for(rows); }
  static int64_t panel_bytes(int64_t inputs) { return ceil_div(inputs, kBlock) * kBlockBytes; }
  static int64_t row_bytes(int64_t inputs) { return padded_row(ceil_div(inputs, kBlock) * sizeof(Activations)); }

  static void prepare(const float* x, int64_t inputs, char* row) {
    constexpr float kLargest = std::numeric_limits<Input>::max();
    for (auto* out = reinterpret_cast<Activations*>(row); inputs > 0; ++out, x += kBlock, inputs -= kBlock) {
      Vec values[kBlock / kLanes], peaks{}, zeros{};  // `zeros` turns NaN on a value that isn't finite
      UNROLLED for (int i = 0; i < kBlock / kLanes; ++i) {
        values[i] = load(x + i * kLanes, inputs - i * kLanes);
        peaks = greater(magnitude(values[i]), peaks), zeros += values[i] * 0.0f;
      }
      float peak = max_lane(peaks), inverse = kLargest / std::max(peak, 1e-30f);
      int32_t rounded[kBlock];
      uint32_t sum = 0;
      UNROLLED for (int i = 0; i < kBlock / kLanes; ++i) {
        Ints integers = nearest(values[i] * inverse);
        std::memcpy(rounded + i * kLanes, &integers, sizeof integers);
      }
      for (int i = 0; i < kBlock; ++i) sum += rounded[i];
      for (int i = 0; i < kBlock; i += 4)
        UNROLLED for (int j = 0; j < 4; ++j) out->values[i + Codes::place(j)] = Input(rounded[i + j]);
      out->scale = peak / kLargest + sum_lanes(zeros);
      out->correction = -out->scale * int32_t(sum);
    }
  }

  static void unpack_row(const Matrix& weight, int64_t row, float* out) {
    int64_t panel = row / (2 * kLanes), half = row / kLanes % 2, lane = row % kLanes;
    const char* codes = static_cast<const char*>(weight.panels) + panel * panel_bytes(weight.inputs);
    for (int64_t block = 0, first = 0; first < weight.inputs; ++block, first += kBlock, codes += kBlockBytes) {
      Vec scales, zeros;
      read_group(weight, panel, block, half, scales, zeros);
      float scale = scales[lane], zero = zeros[lane];
      for (int k = 0; k < std::min<int64_t>(kBlock, weight.inputs - first); ++k) {
        uint32_t word = read_as<uint32_t>(codes + word_at(k, half) + 4 * lane);
        float code = word >> Codes::shift(k) & Codes::kLargest;
        out[weight.order ? weight.order[first + k] : first + k] = scale * (code - zero);
      }
    }
  }

  template <int Rows, int Panels>
  NOINLINE static void tile(const Matrix& weight, int64_t panel, int64_t apart, const char* x, Prefetch ahead,
                            Vec (*result)[2]) {
    const int64_t blocks = ceil_div(weight.inputs, kBlock), bytes = blocks * kBlockBytes;
    const int64_t stride = row_bytes(weight.inputs);
    const char* codes = static_cast<const char*>(weight.panels) + panel * bytes;
    Vec totals[Panels * Rows][2] = {};
    for (int64_t block = 0; block < blocks; ++block, x += sizeof(Activations), codes += kBlockBytes) {
      UNROLLED for (int each = 0; each < Panels; ++each)
        add_block<Rows>(weight, panel + each * apart, block, codes + each * apart * bytes, x, stride,
                        {ahead.at + each * apart * bytes, ahead.share}, totals + each * Rows);
      ahead.skip(kBlockBytes);
    }
    UNROLLED for (int row = 0; row < Panels * Rows; ++row)
      result[row][0] = totals[row][0], result[row][1] = totals[row][1];
  }

  // The stored codes are one to a byte.
  static void pack(const Matrix& weight, const StoredRows& stored, char* panel) {
    std::memset(panel, 0, panel_bytes(weight.inputs));
    for (int row = 0; row < 2 * kLanes; ++row) {
      auto codes = static_cast<const uint8_t*>(stored.rows[row]);
      for (int64_t first = 0; codes && first < weight.inputs; first += Codes::kPerWord) {
        uint32_t word = 0;
        for (int64_t k = first; k < std::min(weight.inputs, first + Codes::kPerWord); ++k)
          word |= uint32_t(codes[weight.order ? weight.order[k] : k]) << Codes::shift(k - first);
        std::memcpy(panel + (first / Codes::kPerWord * 2 * kLanes + row) * sizeof word, &word, sizeof word);
      }
    }
  }

 private:
  static constexpr int64_t word_at(int input, int half) { return (input / Codes::kPerWord * 2 + half) * sizeof(Words); }

  static INLINE void read_group(const Matrix& weight, int64_t panel, int64_t block, int half, Vec& scales, Vec& zeros) {
    int64_t at = ((panel * weight.groups + weight.group_of[block]) * 2 + half) * kLanes;
    const float* from = static_cast<const float*>(weight.scales) + at;
    __builtin_prefetch(from + 8 * kLanes);
    scales = load(from), zeros = to_float(widen_bytes(weight.zeros + at));
  }

  template <int Rows>
  static INLINE void add_block(const Matrix& weight, int64_t panel, int64_t block, const char* codes, const char* x,
                               int64_t stride, Prefetch ahead, Vec (*totals)[2]) {
    auto of_row = [&](int row) { return reinterpret_cast<const Activations*>(x + row * stride); };
    Ints sums[Rows][2] = {};
    auto add_word = [&](int word) __attribute__((always_inline)) {
      ahead.next<2 * sizeof(Words), 1>(0);
      UNROLLED for (int part = 0; part < Codes::kParts; ++part) {
        Words left = Codes::part(read_as<Words>(codes + 2 * word * sizeof(Words)), part);
        Words right = Codes::part(read_as<Words>(codes + (2 * word + 1) * sizeof(Words)), part);
        UNROLLED for (int row = 0; row < Rows; ++row) {
          Words value = read_as<uint32_t>(x + row * stride + 4 * (word * Codes::kParts + part)) - Words{};
          sums[row][0] = Codes::add(left, value, sums[row][0]);
          sums[row][1] = Codes::add(right, value, sums[row][1]);
        }
      }
    };
    // The CPU's own prefetcher follows a rolled loop better, which matters while memory is the limit.
    if constexpr (Rows > 2 && kWords <= 4) {
      UNROLLED for (int word = 0; word < kWords; ++word) add_word(word);
    } else {
      _Pragma("GCC unroll 1") for (int word = 0; word < kWords; ++word) add_word(word);
    }
    UNROLLED for (int half = 0; half < 2; ++half) {
      Vec scales, zeros;
      read_group(weight, panel, block, half, scales, zeros);
      UNROLLED for (int row = 0; row < Rows; ++row) {
        Vec sum = to_float(Codes::total(sums[row][half])) * of_row(row)->scale;
        sum = multiply_add(zeros, splat(of_row(row)->correction), sum);
        totals[row][half] = multiply_add(sum, scales, totals[row][half]);
      }
    }
  }
};
