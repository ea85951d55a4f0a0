// Products with the panels of a matrix. A panel holds two vectors of outputs, in the order that they are read.
#pragma once
#include "onednn.hpp"

enum Format : int64_t {
  kFloat32, kBFloat16, kFloat16,
  kAmxBFloat16,
  kRoundedInt8, kRoundedInt4,  // made from floats at load
  kBlockInt4, kBlockInt8,      // a checkpoint's codes, multiplied as integers
  kInt4, kInt8, kFloat8,       // a checkpoint's codes, widened to floats
};

struct Matrix {
  const void* panels;
  const OneDnn* onednn;  // null without AMX
  // The rest are only for a checkpoint's codes.
  const void* scales;       // [panel, group of inputs, 2 * kLanes]
  const uint8_t* zeros;     // laid out alike
  const int32_t* group_of;  // for each input, or for each block of them
  const int32_t* order;     // the input that each place in a panel takes; null if that is its own
  int64_t format, inputs, outputs, groups;
};

template <class Product> INLINE const char* panel_of(const Matrix& weight, int64_t panel) {
  return static_cast<const char*>(weight.panels) + panel * Product::panel_bytes(weight.inputs);
}

// What one panel is packed from.
struct StoredRows {
  const void* const* rows;  // [2 * kLanes], with null for a row of padding
  int64_t format;           // of their elements, if those are floats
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

// A few rows wait on memory, which serves several streams faster than one. So their tile reads several panels.
constexpr int kMostStreams = 4;
constexpr int streams_for(int rows) { return rows == 1 ? kMostStreams : rows <= kTileRows / 3 ? 2 : 1; }

// Asks memory for weights that will be needed later, a little at each step of a tile.
struct Prefetch {
  const char* at;
  int64_t share;  // of 256: how much of what it reads a tile asks for

  // For a step that reads `Bytes` of each of several panels.
  template <int64_t Bytes, int Panels> INLINE void next(int64_t apart) {
    UNROLLED for (int panel = 0; panel < Panels; ++panel)
      UNROLLED for (int64_t line = 0; line < Bytes; line += 64) __builtin_prefetch(at + panel * apart + line, 0, kIntoL2);
    skip(Bytes);
  }

  INLINE void skip(int64_t bytes) { at += (bytes * share + 255) >> 8; }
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

// The tile that will be finished next. Its rows lie far apart, so each would otherwise wait for memory in turn.
struct NextTile {
  int64_t first, rows, panel;
};

NOINLINE static void finish_tile(const Output& shared, int64_t first, int64_t rows, int64_t outputs, int64_t panel,
                                 Vec (*sums)[2], NextTile next = {}) {
  const Output output = shared;  // which no store can then alias
  const int64_t top = output.first_row + first, vectors = output.is_gated() ? 1 : 2;
  const float* ahead = output.at + (output.first_row + next.first) * output.stride + next.panel * vectors * kLanes;
  if (output.deltas) output.deltas->add_to_tile(panel, top, rows, sums);
  for (int64_t row = 0; row < std::max(rows, next.rows); ++row, ahead += output.stride) {
    if (row < next.rows) __builtin_prefetch(ahead, 0, kIntoL2), __builtin_prefetch(ahead + vectors * kLanes - 1, 0, kIntoL2);
    if (row < rows) finish_row(output, top + row, outputs, panel, sums[row]);
  }
}

// For rows that make one tile. Each stream runs through its own part of the range.
template <class Product, int Rows, int Streams = Product::streams(Rows)>
void stream_panels(const Matrix& weight, int64_t begin, int64_t end, const char* x, const Output& output) {
  constexpr int64_t kLeadBytes = 3072 / Streams;
  int64_t apart = (end - begin) / Streams, panel_bytes = Product::panel_bytes(weight.inputs);
  for (int64_t panel = begin; panel < begin + apart; ++panel) {
    Vec sums[Streams * Rows][2];
    Prefetch ahead{(const char*)weight.panels + panel * panel_bytes + kLeadBytes, 256};
    Product::template tile<Rows, Streams>(weight, panel, apart, x, ahead, sums);
    _Pragma("GCC unroll 1") for (int stream = 0; stream < Streams; ++stream)
      finish_tile(output, 0, Rows, weight.outputs, panel + stream * apart, sums + stream * Rows);
  }
  if constexpr (Streams > 1) stream_panels<Product, Rows, 1>(weight, begin + Streams * apart, end, x, output);
}

template <class Product>
void multiply_panels(const Matrix& weight, int64_t begin, int64_t end, const char* x, int64_t rows, Output output) {
  constexpr int kRows = Product::kRows;
  if (rows <= kRows)
    return with_constant_rows<kRows>(
        rows, [&](auto constant) { stream_panels<Product, constant()>(weight, begin, end, x, output); });
  int64_t panel_bytes = Product::panel_bytes(weight.inputs), row_bytes = Product::row_bytes(weight.inputs);
  // Tiles of even height: 7 rows run faster as 4 + 3 than as 6 + 1.
  int64_t tiles = ceil_div(rows, kRows), least = rows / tiles, taller = rows % tiles;
  for (int64_t panel = begin; panel < end; ++panel) {
    // The tiles share out the fetching of the next panel.
    Prefetch ahead{(const char*)weight.panels + (panel + 1) * panel_bytes, ceil_div(256, tiles)};
    for (int64_t tile = 0, first = 0; tile < tiles; ++tile, ahead.at += panel_bytes / tiles) {
      int64_t height = least + (tile < taller);
      Vec sums[kRows][2];
      with_constant_rows<kRows>(height, [&](auto constant) {
        Product::template tile<constant(), 1>(weight, panel, 0, x + first * row_bytes, ahead, sums);
      });
      finish_tile(output, first, height, weight.outputs, panel, sums);
      first += height;
    }
  }
}
