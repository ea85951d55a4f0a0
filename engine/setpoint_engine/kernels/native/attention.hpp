// Causal attention that reads KV blocks in place. interface.py describes the cache's layout.
#pragma once
#include <vector>

#include "simd.hpp"

// One KV head of one layer of one sequence.
template <class T> struct PagedHead {
  T* base;
  const int64_t* blocks;
  int64_t block_stride, block_size, head_dim;

  T* keys(int64_t block) const { return base + blocks[block] * block_stride; }      // [dim, slot]
  T* values(int64_t block) const { return keys(block) + block_size * head_dim; }    // [slot, dim]
};

// A query head of a token. The rows of a tile share a KV head, so that it is read once for all of them.
struct QueryRow {
  const float* query;
  float* out;
  int64_t begin, end;  // the positions that it may see
};

// Steps through a sequence's keys a vector of slots at a time.
template <class T> struct KeyCursor {
  const PagedHead<T>& head;
  int64_t block, slot = 0;

  int64_t position() const { return block * head.block_size + slot; }
  const T* keys() const { return head.keys(block) + slot; }
  void advance() {
    slot += kLanes;
    if (slot >= head.block_size) slot = 0, ++block;
  }
};

// Lanes past the end of a block or of the sequence hold junk, which a later store or the mask replaces.
template <int Rows, class T>
NOINLINE void score_keys(const PagedHead<T>& head, const float* queries, int64_t begin, int64_t end, float* scores,
                         int64_t stride) {
  int64_t spare = begin / head.block_size, last_block = (end - 1) / head.block_size;
  for (KeyCursor<T> cursor{head, spare}; cursor.position() < end;) {
    int64_t left_at = cursor.position();
    const T* left = cursor.keys();
    cursor.advance();
    int64_t right_at = cursor.position();
    const T* right = right_at < end ? cursor.keys() : left;
    cursor.advance();
    // What to fetch meanwhile: the keys two turns on, or past the last of them the first values.
    KeyCursor<T> later = cursor;
    later.advance(), later.advance();
    const T* next = later.position() < end ? later.keys() : head.values(std::min(spare++, last_block));

    Vec sums[Rows][2] = {};
    for (int64_t dim = 0, at = 0; dim < head.head_dim; ++dim, at += head.block_size) {
      __builtin_prefetch(next + at);
      Vec a = load(left + at), b = load(right + at);
      UNROLLED for (int row = 0; row < Rows; ++row) {
        Vec query = splat(queries[dim * Rows + row]);
        sums[row][0] = multiply_add(query, a, sums[row][0]);
        sums[row][1] = multiply_add(query, b, sums[row][1]);
      }
    }
    UNROLLED for (int row = 0; row < Rows; ++row) {
      store(scores + row * stride + left_at, sums[row][0]);
      store(scores + row * stride + right_at, sums[row][1]);
    }
  }
}

// Turns scores in [begin, end) into unnormalised weights, zero where the row may not look. Returns their sum.
INLINE float weigh_scores(const QueryRow& row, int64_t begin, int64_t end, float* scores) {
  begin = begin / kLanes * kLanes;
  end = ceil_div(end, kLanes) * kLanes;
  std::fill(scores + begin, scores + row.begin, -INFINITY);
  std::fill(scores + row.end, scores + end, -INFINITY);
  Vec peaks = splat(-INFINITY), total{};
  for (int64_t at = begin; at < end; at += kLanes) peaks = load(scores + at) > peaks ? load(scores + at) : peaks;
  float peak = max_lane(peaks);
  for (int64_t at = begin; at < end; at += kLanes) {
    Vec weights = exponential(load(scores + at) - peak);
    store(scores + at, weights);
    total += weights;
  }
  return sum_lanes(total);
}

// Adds two vectors of the values in [begin, end), times their weights, to `mixed`. Only slots that were
// written are read, so stale values in a reused block can't leak in. Meanwhile it fetches its share of the
// blocks that lie `ahead`, up to `last_block`.
template <int Rows, class T>
NOINLINE void mix_values(const PagedHead<T>& head, int64_t dim, int64_t begin, int64_t end, int64_t ahead,
                         int64_t last_block, const float* weights, int64_t stride, float* mixed) {
  Vec sums[Rows][2];
  UNROLLED for (int row = 0; row < Rows; ++row)
    sums[row][0] = load(mixed + 2 * row * kLanes), sums[row][1] = load(mixed + (2 * row + 1) * kLanes);
  for (int64_t block = begin / head.block_size, at = begin; at < end; ++block) {
    const T* values = head.values(block) + (at - block * head.block_size) * head.head_dim + dim;
    const T* later = head.values(std::min(block + ahead, last_block)) + dim * head.block_size;
    for (int64_t stop = std::min(end, (block + 1) * head.block_size); at < stop; ++at, values += head.head_dim) {
      __builtin_prefetch(later), later += 2 * kLanes;
      Vec a = load(values), b = load(values + kLanes);
      UNROLLED for (int row = 0; row < Rows; ++row) {
        Vec weight = splat(weights[row * stride + at]);
        sums[row][0] = multiply_add(weight, a, sums[row][0]);
        sums[row][1] = multiply_add(weight, b, sums[row][1]);
      }
    }
  }
  UNROLLED for (int row = 0; row < Rows; ++row)
    store(mixed + 2 * row * kLanes, sums[row][0]), store(mixed + (2 * row + 1) * kLanes, sums[row][1]);
}

template <int Rows, class T> void attend(const PagedHead<T>& head, const QueryRow* rows, float scale) {
  int64_t begin = rows[0].begin, end = rows[Rows - 1].end;
  int64_t stride = (ceil_div(end, kLanes) + 2) * kLanes;
  int64_t width = ceil_div(head.head_dim, 2 * kLanes) * 2 * kLanes;
  thread_local std::vector<float> scratch;
  scratch.resize(std::max<size_t>(scratch.size(), Rows * (stride + 2 * width)));
  float *scores = scratch.data(), *queries = scores + Rows * stride, *mixed = queries + Rows * width;

  float totals[Rows];
  for (int row = 0; row < Rows; ++row)
    for (int64_t dim = 0; dim < head.head_dim; ++dim) queries[dim * Rows + row] = rows[row].query[dim] * scale;
  score_keys<Rows>(head, queries, begin, end, scores, stride);
  for (int row = 0; row < Rows; ++row) totals[row] = weigh_scores(rows[row], begin, end, scores + row * stride);

  // A decode waits on memory, so it takes its values a short stretch at a time while the next arrives.
  // A full tile is a prefill's, whose values the tile before it has just read.
  int64_t blocks = ceil_div(Rows < kTileRows ? 64 : 256, head.block_size), stretch = blocks * head.block_size;
  int64_t last_block = (end - 1) / head.block_size;
  std::fill_n(mixed, Rows * width, 0.0f);
  for (int64_t at = begin / head.block_size * head.block_size; at < end; at += stretch)
    for (int64_t dim = 0; dim < head.head_dim; dim += 2 * kLanes)
      mix_values<Rows>(head, dim, std::max(at, begin), std::min(at + stretch, end), blocks, last_block, scores, stride,
                       mixed + dim * Rows);
  for (int64_t dim = 0; dim < head.head_dim; dim += 2 * kLanes)
    for (int row = 0; row < Rows; ++row)
      for (int64_t half = 0, at = dim; half < 2; ++half, at += kLanes)
        store(rows[row].out + at, load(mixed + dim * Rows + (2 * row + half) * kLanes) / totals[row], head.head_dim - at);
}
