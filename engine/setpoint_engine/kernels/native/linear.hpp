// Matrix multiplies over weights that packing.py laid out as panels, two vectors wide.
#pragma once
#include "simd.hpp"
#include "threads.hpp"

struct Linear {
  const void* panels;      // [panel, input, 2 * kLanes]
  const BFloat16* scales;  // [panel, group of inputs, 2 * kLanes] if the panels are int8, or null
  const float* bias;       // [output], or null
  int64_t inputs, outputs;
};

template <class Body> void for_each_row(ThreadPool& pool, int64_t rows, const Body& body) {
  constexpr int64_t kRowsPerTask = 4;
  pool.run(ceil_div(rows, kRowsPerTask), [&](int64_t task) {
    for (int64_t row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) body(row);
  });
}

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

// Asks memory for weights that will be needed later, a little at each step of a tile.
struct Prefetch {
  const char* at;
  int64_t stride;

  INLINE void next() { __builtin_prefetch(at), at += stride; }
};

// Float32 activations times weights that are stored as T. int8.hpp and bfloat16.hpp have the other products.
template <class T> struct FloatProduct {
  static constexpr int64_t kInputBytes = sizeof(float), kStepBytes = 2 * kLanes * sizeof(T);
  const Linear& weight;
  const float* activations;

  int64_t steps() const { return weight.inputs; }

  static void unpack_row(const Linear& weight, int64_t row, float* out) {
    const T* weights = static_cast<const T*>(weight.panels) + row / (2 * kLanes) * weight.inputs * 2 * kLanes;
    for (int64_t k = 0; k < weight.inputs; ++k, weights += 2 * kLanes) {
      Vec halves[2];
      load_panel_row(weights, halves[0], halves[1]);
      out[k] = halves[row / kLanes % 2][row % kLanes];
    }
  }

  template <int Rows>
  __attribute__((noinline)) void tile(int64_t panel, int64_t first, Prefetch ahead, Vec (*result)[2]) const {
    const int64_t inputs = weight.inputs;
    const T* weights = static_cast<const T*>(weight.panels) + panel * inputs * 2 * kLanes;
    const float* x = activations + first * inputs;
    Vec sums[Rows][2] = {};
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < inputs; ++k, weights += 2 * kLanes) {
      ahead.next();
      Vec left, right;
      load_panel_row(weights, left, right);
      UNROLLED for (int row = 0; row < Rows; ++row) {
        Vec value = splat(x[row * inputs + k]);
        sums[row][0] = multiply_add(value, left, sums[row][0]);
        sums[row][1] = multiply_add(value, right, sums[row][1]);
      }
    }
    UNROLLED for (int row = 0; row < Rows; ++row) result[row][0] = sums[row][0], result[row][1] = sums[row][1];
  }
};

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

template <class Product>
void multiply_panel(const Product& product, const Linear& weight, Epilogue epilogue, int64_t panel, int64_t start,
                    int64_t rows, float* out) {
  constexpr int64_t kPrefetchBytes = 2048;
  int64_t panel_bytes = product.steps() * Product::kStepBytes;
  // Tiles of even height: 7 rows run faster as 4 + 3 than as 6 + 1.
  int64_t tiles = ceil_div(rows, kTileRows);
  // A lone tile streams its own panel. Several share out the fetching of the next one.
  Prefetch ahead{(const char*)weight.panels + panel * panel_bytes + (tiles == 1 ? kPrefetchBytes : panel_bytes),
                 ceil_div(Product::kStepBytes, tiles)};
  for (int64_t tile = 0; tile < tiles; ++tile, ahead.at += ahead.stride * product.steps()) {
    int64_t first = start + rows * tile / tiles, height = start + rows * (tile + 1) / tiles - first;
    Vec sums[kTileRows][2];
    with_constant_rows(height, [&](auto constant) { product.template tile<constant()>(panel, first, ahead, sums); });
    for (int64_t row = 0; row < height; ++row)
      finish_row(weight, epilogue, panel, sums[row], out + (first + row) * weight.outputs);
  }
}

template <class Product>
void multiply(ThreadPool& pool, const Product& product, const Linear& weight, Epilogue epilogue, int64_t rows,
              float* out) {
  constexpr int64_t kBandBytes = 256 << 10;  // a band of activations stays in L2 while the panels pass over it
  int64_t panels = ceil_div(weight.outputs, epilogue == Epilogue::kGate ? kLanes : 2 * kLanes);
  int64_t band = std::max<int64_t>(4, kBandBytes / (Product::kInputBytes * weight.inputs * kTileRows)) * kTileRows;
  int64_t groups = std::min(panels, pool.size() * (rows > kTileRows ? 6 : 3));
  pool.run(ceil_div(rows, band) * groups, [&](int64_t task) {
    int64_t first = task / groups * band, group = task % groups;
    for (int64_t panel = panels * group / groups; panel < panels * (group + 1) / groups; ++panel)
      multiply_panel(product, weight, epilogue, panel, first, std::min(band, rows - first), out);
  });
}
