// Products with one panel of a matrix. packing.py lays weights out as panels, two vectors of outputs wide.
#pragma once
#include "simd.hpp"

enum Format : int64_t { kFloat32, kBFloat16, kFloat16, kRoundedInt8, kInt4, kInt8, kFloat8 };

struct Matrix {
  const void* panels;       // [panel, input, 2 * kLanes]
  const void* scales;       // [panel, group of inputs, 2 * kLanes], unless the format is a plain float
  const uint8_t* zeros;     // laid out alike, for a checkpoint's own quantized formats
  const int32_t* group_of;  // [input], for those too
  int64_t format, inputs, outputs, groups;
};

// In a gated matrix, a panel holds one vector of the gate and one of the up projection.
enum Epilogue : int64_t { kStore, kAddToResidual, kGateBySilu, kGateByGelu };

// What adapters add to a product.
struct Deltas {
  virtual void add_to_tile(int64_t panel, int64_t first_row, int64_t rows, Vec (*sums)[2]) const = 0;
};

// Where a product's rows go, and what happens to them on the way.
struct Output {
  float* at;
  int64_t stride;
  Epilogue epilogue = kStore;
  const float* bias = nullptr;
  float residual_scale = 1;
  const Deltas* deltas = nullptr;
  int64_t first_row = 0;

  bool is_gated() const { return epilogue >= kGateBySilu; }
  Output from_row(int64_t row) const { return {at, stride, epilogue, bias, residual_scale, deltas, row}; }
};

// An odd number of cache lines, because rows that lie a multiple of 4 KiB apart evict each other from L1.
constexpr int64_t padded_row(int64_t bytes) { return (ceil_div(bytes, 64) | 1) * 64; }

template <class T> INLINE void load_panel_row(const T* row, Vec& left, Vec& right) {
  left = load(row);
  right = load(row + kLanes);
}

// bfloat16 panels interleave their halves, so that widening takes one shift and one mask.
INLINE void load_panel_row(const BFloat16* row, Vec& left, Vec& right) {
  Words pairs = read_as<Words>(row);
  left = (Vec)(pairs << 16);
  right = (Vec)(pairs & 0xffff0000);
}

// Asks memory for weights that will be needed later, a little at each step of a tile.
struct Prefetch {
  const char* at;
  int64_t stride;

  INLINE void next() { __builtin_prefetch(at), at += stride; }
};

// Each kind of product has its own form for a row of activations, which `prepare` writes.
struct FloatRows {
  static int64_t row_bytes(int64_t inputs) { return padded_row(inputs * sizeof(float)); }
  static void prepare(const float* x, int64_t inputs, char* row) { std::memcpy(row, x, inputs * sizeof(float)); }
  static int64_t steps(int64_t inputs) { return inputs; }
};

// Float32 activations times weights that are stored as T. The other products are in files of their own.
template <class T> struct FloatProduct : FloatRows {
  static constexpr int64_t kStepBytes = 2 * kLanes * sizeof(T);

  static void unpack_row(const Matrix& weight, int64_t row, float* out) {
    const T* weights = static_cast<const T*>(weight.panels) + row / (2 * kLanes) * weight.inputs * 2 * kLanes;
    for (int64_t k = 0; k < weight.inputs; ++k, weights += 2 * kLanes) {
      Vec halves[2];
      load_panel_row(weights, halves[0], halves[1]);
      out[k] = halves[row / kLanes % 2][row % kLanes];
    }
  }

  template <int Rows>
  NOINLINE static void tile(const Matrix& weight, int64_t panel, const char* x, Prefetch ahead, Vec (*result)[2]) {
    const int64_t inputs = weight.inputs, stride = row_bytes(inputs);
    const T* weights = static_cast<const T*>(weight.panels) + panel * inputs * 2 * kLanes;
    Vec sums[Rows][2] = {};
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < inputs; ++k, x += sizeof(float), weights += 2 * kLanes) {
      ahead.next();
      Vec left, right;
      load_panel_row(weights, left, right);
      UNROLLED for (int row = 0; row < Rows; ++row) {
        Vec value = splat(read_as<float>(x + row * stride));
        sums[row][0] = multiply_add(value, left, sums[row][0]);
        sums[row][1] = multiply_add(value, right, sums[row][1]);
      }
    }
    UNROLLED for (int row = 0; row < Rows; ++row) result[row][0] = sums[row][0], result[row][1] = sums[row][1];
  }
};

INLINE void finish_row(const Output& output, int64_t row, int64_t outputs, int64_t panel, const Vec* sums) {
  float* out = output.at + row * output.stride;
  if (output.is_gated()) {
    int64_t column = panel * kLanes, count = outputs - column;
    Vec gate = sums[0], up = sums[1];
    // GELU's tanh form is also x * sigmoid(...).
    Vec logit = output.epilogue == kGateBySilu ? gate : gate * (1.59576912f + 0.07135482f * gate * gate);
    return store(out + column, gate / (1.0f + exponential(-logit)) * up, count);
  }
  for (int half = 0; half < 2; ++half) {
    int64_t column = (2 * panel + half) * kLanes, count = outputs - column;
    Vec value = sums[half];
    if (output.bias) value += load(output.bias + column, count);
    if (output.epilogue == kAddToResidual)
      value = multiply_add(value, splat(output.residual_scale), load(out + column, count));
    store(out + column, value, count);
  }
}

template <class Product>
void multiply_panels(const Matrix& weight, int64_t begin, int64_t end, const char* x, int64_t rows, Output output) {
  constexpr int64_t kPrefetchBytes = 2048;
  int64_t steps = Product::steps(weight.inputs), panel_bytes = steps * Product::kStepBytes;
  int64_t row_bytes = Product::row_bytes(weight.inputs);
  // Tiles of even height: 7 rows run faster as 4 + 3 than as 6 + 1.
  int64_t tiles = ceil_div(rows, kTileRows), least = rows / tiles, taller = rows % tiles;
  // A lone tile streams its own panel. Several share out the fetching of the next one.
  int64_t lead = tiles == 1 ? kPrefetchBytes : panel_bytes, stride = ceil_div(Product::kStepBytes, tiles);
  for (int64_t panel = begin; panel < end; ++panel) {
    Prefetch ahead{(const char*)weight.panels + panel * panel_bytes + lead, stride};
    for (int64_t tile = 0, first = 0; tile < tiles; ++tile, ahead.at += stride * steps) {
      int64_t height = least + (tile < taller);
      Vec sums[kTileRows][2];
      with_constant_rows(height, [&](auto constant) {
        Product::template tile<constant()>(weight, panel, x + first * row_bytes, ahead, sums);
      });
      int64_t top = output.first_row + first;
      if (output.deltas) output.deltas->add_to_tile(panel, top, height, sums);
      for (int64_t row = 0; row < height; ++row) finish_row(output, top + row, weight.outputs, panel, sums[row]);
      first += height;
    }
  }
}
