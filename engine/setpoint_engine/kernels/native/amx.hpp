// Products of many rows, through oneDNN.
#pragma once
#include "bfloat16.hpp"
#include "buffer.hpp"

// A band of activations stays in L2 while the panels pass over it. One that is too deep for that is taken in slices,
// each against several panels, whose sums wait in L2 as well.
constexpr int64_t kAmxBandBytes = 1344 << 10, kAmxSliceBytes = 640 << 10, kAmxBandRows = 320, kAmxSlicedPanels = 16;

template <class Product>
void multiply_on_amx(const Matrix& weight, int64_t begin, int64_t end, const char* x, int64_t rows, Output output) {
  using Input = typename Product::AmxInput;
  constexpr int64_t kWidth = 2 * kLanes;
  const AmxTiles tiles(rows);
  const int64_t depth = Product::depth(weight.inputs), stride = Product::row_bytes(weight.inputs);
  const int64_t slices = rows * stride > kAmxBandBytes ? ceil_div(rows * stride, kAmxSliceBytes) : 1;
  const int64_t slice = slices > 1 ? round_up(ceil_div(depth, slices), 256) : depth;
  const int64_t together = slices > 1 ? kAmxSlicedPanels : 1, kept_rows = slices > 1 ? tiles.count * tiles.height : 0;
  thread_local Buffer buffer;
  auto kept = buffer.hold<Vec[2]>(together * kept_rows + tiles.height);

  for (; begin < end; begin += together)
    for (int64_t first = 0; first < depth; first += slice)
      for (int64_t panel = begin; panel < std::min(end, begin + together); ++panel) {
        const int64_t count = std::min(slice, depth - first);
        const Input* weights = Product::amx_weights(panel_of<Product>(weight, panel), first, count);
        for (int64_t top = 0; top < rows; top += tiles.height) {
          Vec(*sums)[2] = slices > 1 ? kept + (panel - begin) * kept_rows + top : kept;
          const Input* from = reinterpret_cast<const Input*>(x + top * stride) + first;
          weight.onednn->multiply({tiles.height, kWidth, count}, {from, stride / int64_t(sizeof(Input))}, {weights, kWidth},
                                  sums, kWidth, first > 0);
          if (first + count < depth) continue;
          int64_t height = std::min(tiles.height, rows - top);
          Product::scale(weight, panel, x + top * stride, height, sums);
          int64_t next = top + height < rows ? top + height : 0;
          finish_tile(output, top, height, weight.outputs, panel, sums, {next, tiles.height, panel + !next});
        }
      }
}

// A few rows only wait on memory, which vector code can ask ahead. It sums in AMX's order.
struct AmxBFloat16Product : PairedLayout<kAmxDepth> {
  static constexpr int kRows = 3;

  static constexpr int streams(int rows) { return rows == 1 ? 2 : 1; }

  template <int Rows, int Panels>
  NOINLINE static void tile(const Matrix& weight, int64_t panel, int64_t apart, const char* x, Prefetch ahead,
                            Vec (*result)[2]) {
    const int64_t stride = row_bytes(weight.inputs), gap = apart * panel_bytes(weight.inputs);
    const char* weights = panel_of<AmxBFloat16Product>(weight, panel);
    Vec totals[Panels * Rows][2] = {};
    for (int64_t left = depth(weight.inputs); left; left -= kAmxDepth) {
      Vec even[Panels * Rows][2] = {}, odd[Panels * Rows][2] = {};
      _Pragma("GCC unroll 2") for (int step = 0; step < kAmxDepth / 2; ++step, x += 4, weights += kStepBytes) {
        ahead.next<kStepBytes, Panels>(gap);
        UNROLLED for (int at = 0; at < Panels * Rows; ++at) {
          Words value = read_as<uint32_t>(x + at % Rows * stride) - Words{};
          UNROLLED for (int half = 0; half < 2; ++half) {
            Words pairs = read_as<Words>(weights + at / Rows * gap + half * sizeof(Words));
            even[at][half] = multiply_add(first_of(value), first_of(pairs), even[at][half]);
            odd[at][half] = multiply_add(second_of(value), second_of(pairs), odd[at][half]);
          }
        }
      }
      UNROLLED for (int at = 0; at < Panels * Rows; ++at)
        UNROLLED for (int half = 0; half < 2; ++half) totals[at][half] += even[at][half] + odd[at][half];
    }
    UNROLLED for (int at = 0; at < Panels * Rows; ++at) result[at][0] = totals[at][0], result[at][1] = totals[at][1];
  }

  using AmxInput = BFloat16;
  static constexpr int kMostVectorRows = kRows;
  static const BFloat16* amx_weights(const char* panel, int64_t first, int64_t) {
    return reinterpret_cast<const BFloat16*>(panel) + first * 2 * kLanes;
  }
  static void scale(const Matrix&, int64_t, const char*, int64_t, Vec (*)[2]) {}
};
