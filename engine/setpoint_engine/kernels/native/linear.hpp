// Matrix multiplies over weights that packing.py laid out as panels, two vectors wide.
#pragma once
#include "simd.hpp"
#include "threads.hpp"

struct Linear {
  const void* panels;  // [panel, input, 2 * kLanes]
  const float* bias;   // [output], or null
  int64_t inputs, outputs;
};

enum class Epilogue {
  kStore,
  kAddToResidual,
  kGate,  // a panel holds one vector of the gate and one of the up projection
};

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

template <int Rows, class T>
__attribute__((noinline)) void multiply_tile(const float* x, int64_t inputs, const T* panel,
                                             const char* ahead, int64_t ahead_stride, Vec (*result)[2]) {
  Vec sums[Rows][2] = {};
  for (int64_t k = 0; k < inputs; ++k, panel += 2 * kLanes, ahead += ahead_stride) {
    __builtin_prefetch(ahead);
    Vec left, right;
    load_panel_row(panel, left, right);
    UNROLLED for (int row = 0; row < Rows; ++row) {
      Vec value = splat(x[row * inputs + k]);
      sums[row][0] = multiply_add(value, left, sums[row][0]);
      sums[row][1] = multiply_add(value, right, sums[row][1]);
    }
  }
  UNROLLED for (int row = 0; row < Rows; ++row) result[row][0] = sums[row][0], result[row][1] = sums[row][1];
}

INLINE void finish_row(const Linear& weight, Epilogue epilogue, int64_t panel, const Vec* sums, float* out) {
  if (epilogue == Epilogue::kGate) {
    int64_t column = panel * kLanes;
    return store(out + column, sums[0] / (1.0f + exponential(-sums[0])) * sums[1], weight.outputs - column);
  }
  for (int half = 0; half < 2; ++half) {
    int64_t column = (2 * panel + half) * kLanes, count = weight.outputs - column;
    Vec value = sums[half];
    if (weight.bias) value += load(weight.bias + column, count);
    if (epilogue == Epilogue::kAddToResidual) value += load(out + column, count);
    store(out + column, value, count);
  }
}

template <class T>
void multiply_panel(const Linear& weight, Epilogue epilogue, int64_t panel, const float* x, int64_t rows,
                    float* out) {
  constexpr int64_t kRowBytes = 2 * kLanes * sizeof(T), kPrefetchBytes = 1024;
  const T* weights = static_cast<const T*>(weight.panels) + panel * weight.inputs * 2 * kLanes;
  // Tiles of even height: 7 rows run faster as 4 + 3 than as 6 + 1.
  int64_t tiles = ceil_div(rows, kTileRows);
  // A lone tile streams its own panel. Several share out the fetching of the next one.
  int64_t stride = ceil_div(kRowBytes, tiles);
  const char* ahead = (const char*)weights + (tiles == 1 ? kPrefetchBytes : weight.inputs * kRowBytes);
  for (int64_t tile = 0; tile < tiles; ++tile, ahead += stride * weight.inputs) {
    int64_t first = rows * tile / tiles, height = rows * (tile + 1) / tiles - first;
    Vec sums[kTileRows][2];
    with_constant_rows(height, [&](auto constant) {
      multiply_tile<constant()>(x + first * weight.inputs, weight.inputs, weights, ahead, stride, sums);
    });
    for (int64_t row = 0; row < height; ++row)
      finish_row(weight, epilogue, panel, sums[row], out + (first + row) * weight.outputs);
  }
}

template <class T>
void linear(ThreadPool& pool, const Linear& weight, Epilogue epilogue, const float* x, int64_t rows, float* out) {
  constexpr int64_t kBandBytes = 256 << 10;  // a band of x stays in L2 while the panels pass over it
  int64_t panels = ceil_div(weight.outputs, epilogue == Epilogue::kGate ? kLanes : 2 * kLanes);
  int64_t band = std::max<int64_t>(4, kBandBytes / (4 * weight.inputs * kTileRows)) * kTileRows;
  int64_t groups = std::min(panels, pool.size() * (rows > kTileRows ? 6 : 3));
  pool.run(ceil_div(rows, band) * groups, [&](int64_t task) {
    int64_t first = task / groups * band, group = task % groups;
    for (int64_t panel = panels * group / groups; panel < panels * (group + 1) / groups; ++panel)
      multiply_panel<T>(weight, epilogue, panel, x + first * weight.inputs, std::min(band, rows - first),
                        out + first * weight.outputs);
  });
}
