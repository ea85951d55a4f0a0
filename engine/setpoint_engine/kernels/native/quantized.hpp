// Products with a checkpoint's own quantized weights, which are widened to float32 in registers.
//
// Each input names its group, so groups may have any size. This serves what integers.hpp can't.
#pragma once
#include "floats.hpp"

// A codec reads one input's row of a panel. What it gives, times kUnit, is the code's value.
struct Int4Codec {
  static constexpr int64_t kBytes = kLanes;  // the left half is in the low nibbles
  static constexpr float kUnit = 1;

  static INLINE void decode(const uint8_t* from, Vec* halves) {
    Ints both = widen_bytes(from);
    halves[0] = to_float(both & 15), halves[1] = to_float(both >> 4);
  }
};

struct Int8Codec {
  static constexpr int64_t kBytes = 2 * kLanes;
  static constexpr float kUnit = 1;

  static INLINE void decode(const uint8_t* from, Vec* halves) {
    halves[0] = to_float(widen_bytes(from)), halves[1] = to_float(widen_bytes(from + kLanes));
  }
};

// E4M3's exponent and mantissa are moved to where float16 has them, whose bias is 8 more.
struct Float8Codec {
  static constexpr int64_t kBytes = 2 * kLanes;  // the halves are interleaved
  static constexpr float kUnit = 256;

  static INLINE void decode(const uint8_t* from, Vec* halves) {
    using Signed = int16_t __attribute__((vector_size(2 * kLanes)));
    Halves both = read_as<Halves>(from);
    Halves left = (Halves)((Signed)(both << 8) >> 1) & 0xbf80, right = (Halves)((Signed)both >> 1) & 0xbf80;
    halves[0] = load(reinterpret_cast<const Float16*>(&left));
    halves[1] = load(reinterpret_cast<const Float16*>(&right));
  }
};

template <class Codec> class PanelReader {
 public:
  PanelReader(const Matrix& weight, int64_t panel)
      : codes_(static_cast<const uint8_t*>(weight.panels) + panel * weight.inputs * Codec::kBytes),
        scales_(static_cast<const float*>(weight.scales) + panel * weight.groups * 2 * kLanes),
        zeros_(weight.zeros + panel * weight.groups * 2 * kLanes), group_of_(weight.group_of) {}

  INLINE void next(Vec* halves) {
    if (int32_t group = *group_of_++; group != group_) enter(group);
    Codec::decode(codes_, halves);
    codes_ += Codec::kBytes;
    UNROLLED for (int half = 0; half < 2; ++half) halves[half] = multiply_add(halves[half], scale_[half], offset_[half]);
  }

 private:
  INLINE void enter(int32_t group) {
    group_ = group;
    UNROLLED for (int half = 0; half < 2; ++half) {
      int64_t at = (2 * int64_t(group) + half) * kLanes;
      __builtin_prefetch(scales_ + at + 8 * kLanes), __builtin_prefetch(zeros_ + at + 8 * kLanes);
      scale_[half] = load(scales_ + at) * Codec::kUnit;
      offset_[half] = -to_float(widen_bytes(zeros_ + at)) * scale_[half];
    }
  }

  const uint8_t* codes_;
  const float* scales_;
  const uint8_t* zeros_;
  const int32_t* group_of_;
  int32_t group_ = -1;
  Vec scale_[2] = {}, offset_[2] = {};
};

template <class Codec> struct QuantizedProduct : FloatRows {
  static constexpr int kRows = kTileRows;
  static constexpr auto pack = nullptr;  // packing.py does

  static constexpr int streams(int) { return 1; }
  static int64_t panel_bytes(int64_t inputs) { return inputs * Codec::kBytes; }

  static void unpack_row(const Matrix& weight, int64_t row, float* out) {
    PanelReader<Codec> reader(weight, row / (2 * kLanes));
    for (int64_t k = 0; k < weight.inputs; ++k) {
      Vec halves[2];
      reader.next(halves);
      out[k] = halves[row / kLanes % 2][row % kLanes];
    }
  }

  template <int Rows, int>
  NOINLINE static void tile(const Matrix& weight, int64_t panel, int64_t, const char* x, Prefetch ahead, Vec (*result)[2]) {
    const int64_t inputs = weight.inputs, stride = row_bytes(inputs);
    PanelReader<Codec> reader(weight, panel);
    Vec sums[Rows][2] = {};
    for (int64_t k = 0; k < inputs; ++k, x += sizeof(float)) {
      ahead.next<Codec::kBytes, 1>(0);
      Vec halves[2];
      reader.next(halves);
      UNROLLED for (int row = 0; row < Rows; ++row) {
        Vec value = splat(read_as<float>(x + row * stride));
        sums[row][0] = multiply_add(value, halves[0], sums[row][0]);
        sums[row][1] = multiply_add(value, halves[1], sums[row][1]);
      }
    }
    UNROLLED for (int row = 0; row < Rows; ++row) result[row][0] = sums[row][0], result[row][1] = sums[row][1];
  }
};
