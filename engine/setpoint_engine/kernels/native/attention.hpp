// Causal attention of a band of rows over one segment of KV blocks. interface.py describes the cache's layout.
#pragma once
#include <numeric>
#include <vector>

#include "attention_math.hpp"
#include "buffer.hpp"

// One KV head of one layer of one sequence.
template <class T> struct PagedHead {
  T* base;
  const int64_t* blocks;
  int64_t block_stride, block_size, head_dim;

  T* keys(int64_t block) const { return base + blocks[block] * block_stride; }      // [dim, slot]
  T* values(int64_t block) const { return keys(block) + block_size * head_dim; }    // [slot, dim]
  PagedHead from_block(int64_t first) const { return {base, blocks + first, block_stride, block_size, head_dim}; }
};

// Asks memory for the same part of several blocks, a little at each step. Then it stays on the last.
class Lookahead {
 public:
  template <class T>
  Lookahead(const PagedHead<T>& head, int64_t first, int64_t last, int64_t offset, int64_t elements)
      : base_((const char*)(head.base + offset)), block_(head.blocks + first), last_(head.blocks + last),
        stride_(head.block_stride * sizeof(T)), bytes_(elements * sizeof(T)) {
    enter();
  }

  template <int64_t Bytes> INLINE void next() {
    UNROLLED for (int64_t line = 0; line < Bytes; line += 64) __builtin_prefetch(at_ + line, 0, kIntoL2);
    at_ += Bytes;
    if (__builtin_expect(at_ >= stop_, 0)) block_ += block_ < last_, enter();
  }

 private:
  INLINE void enter() { at_ = base_ + *block_ * stride_, stop_ = at_ + bytes_; }

  const char *base_, *at_, *stop_;
  const int64_t *block_, *last_;
  int64_t stride_, bytes_;
};

// Positions, from `begin` up to `end`.
struct Range {
  int64_t begin, end;

  bool is_empty() const { return begin >= end; }
  Range within(int64_t first, int64_t length) const {
    return {std::max<int64_t>(begin - first, 0), std::min(end - first, length)};
  }
};

// A row's attention over some positions: the values, weighed by e^(score - peak), and the sum of those weights.
// It is an array of floats, and this says where the parts are.
struct Mix {
  static constexpr int64_t kPeak = 0, kTotal = 1, kValues = kLanes;

  static int64_t size(int64_t head_dim) { return kValues + ceil_div(head_dim, 2 * kLanes) * 2 * kLanes; }
  static void clear(float* mix) { mix[kTotal] = 0; }

  NOINLINE static void merge(float* into, const float* next, int64_t size) {
    if (next[kTotal] == 0) return;
    if (into[kTotal] == 0) return void(std::memcpy(into, next, size * sizeof(float)));
    float peak = std::max(into[kPeak], next[kPeak]);
    Vec shares = exponential(Vec{into[kPeak] - peak, next[kPeak] - peak});
    Vec old = splat(shares[0]), added = splat(shares[1]);
    into[kPeak] = peak, into[kTotal] = multiply_add(splat(into[kTotal]), old, next[kTotal] * added)[0];
    for (int64_t at = kValues; at < size; at += kLanes)
      store(into + at, multiply_add(load(into + at), old, load(next + at) * added));
  }
};

// Rows that share a KV head, which count (token, query head within its group) pairs.
struct BandShape {
  int64_t rows, head_dim, block_size, segment_tokens;

  int64_t slack() const { return 4 * std::max<int64_t>(kLanes, block_size) + kLanes; }  // for KeyVectors' junk
};

// What a band sees of one segment, counting from its start.
struct Segment {
  const Range* seen;  // [row]
  Range range;        // that covers them all
  Lookahead &values, &later;

  Range seen_by(int64_t top, int64_t height) const { return {seen[top].begin, seen[top + height - 1].end}; }
};

// Walks over a range's keys, several vectors of slots at a time. Lanes past the end of a block or of the range hold
// junk, which a later store or the mask replaces.
template <int Vectors, class T> class KeyVectors {
 public:
  KeyVectors(const PagedHead<T>& head, Range range) : head_(head), end_(range.end), block_(range.begin / head.block_size) {}

  INLINE bool advance() {
    if (block_ * head_.block_size + slot_ >= end_) return false;
    UNROLLED for (int vector = 0; vector < Vectors; ++vector) {
      positions[vector] = block_ * head_.block_size + slot_;
      keys[vector] = vector == 0 || positions[vector] < end_ ? head_.keys(block_) + slot_ * kColumnWidth<T> : keys[0];
      if ((slot_ += kLanes) >= head_.block_size) slot_ = 0, ++block_;
    }
    return true;
  }

  const T* keys[Vectors];
  int64_t positions[Vectors];

 private:
  const PagedHead<T> head_;
  int64_t end_, block_, slot_ = 0;
};

// A few rows take more vectors at once, to have as many sums in flight.
constexpr int vectors_for(int rows) { return rows <= kTileRows / 3 ? 4 : 2; }

// `queries` is [step, row, line].
template <class Math, int Rows, class T>
NOINLINE void score_keys(const PagedHead<T>& head, const typename Math::Factor* queries, Range range,
                         Lookahead& lookahead, float* scores, int64_t stride) {
  constexpr int kVectors = vectors_for(Rows);
  const int64_t block_size = head.block_size, dims = head.head_dim;
  Lookahead ahead = lookahead;
  for (KeyVectors<kVectors, T> at(head, range); at.advance();) {
    Vec sums[Rows][kVectors] = {};
    for (int64_t dim = 0; dim < dims; dim += Math::kLines) {
      ahead.next<Math::kLines * kVectors * kLanes * sizeof(T)>();
      typename Math::Operand loaded[kVectors];
      UNROLLED for (int vector = 0; vector < kVectors; ++vector)
        loaded[vector] = Math::read(at.keys[vector] + dim * block_size, block_size);
      UNROLLED for (int row = 0; row < Rows; ++row) {
        auto query = Math::broadcast(queries + dim * Rows + row * Math::kLines);
        UNROLLED for (int vector = 0; vector < kVectors; ++vector)
          sums[row][vector] = Math::accumulate(query, loaded[vector], sums[row][vector]);
      }
    }
    UNROLLED for (int row = 0; row < Rows; ++row)
      UNROLLED for (int vector = 0; vector < kVectors; ++vector)
        store(scores + row * stride + at.positions[vector], sums[row][vector]);
  }
  lookahead = ahead;
}

// Turns the scores in `range` into weights, which are zero outside what the row has `seen`.
template <class Math>
NOINLINE void weigh_scores(Range seen, Range range, float* scores, typename Math::Factor* weights, float* mix) {
  int64_t begin = range.begin / kLanes * kLanes, end = round_up(range.end, kLanes);
  if (seen.is_empty()) return std::fill(weights + begin, weights + end, typename Math::Factor{}), Mix::clear(mix);
  std::fill(scores + begin, scores + seen.begin, -INFINITY);
  std::fill(scores + seen.end, scores + end, -INFINITY);
  Vec peaks = splat(-INFINITY), total{};
  for (int64_t at = begin; at < end; at += kLanes) peaks = greater(load(scores + at), peaks);
  float peak = max_lane(peaks);
  for (int64_t at = begin; at < end; at += kLanes) {
    Vec weighed = Math::weigh(load(scores + at) - peak);
    store(weights + at, weighed);
    total += weighed;
  }
  mix[Mix::kPeak] = peak, mix[Mix::kTotal] = sum_lanes(total);
}

// Sums some vectors of the values, from `dim` on, times their weights. Only slots that were written are used,
// so stale values in a reused block can't leak in.
template <class Math, int Rows, int Vectors, class T>
NOINLINE void mix_values(const PagedHead<T>& head, int64_t dim, Range range, Lookahead& lookahead,
                         const typename Math::Factor* weights, int64_t stride, float* mixes) {
  constexpr int kLines = Math::kLines;
  const int64_t block_size = head.block_size, dims = head.head_dim;
  Lookahead ahead = lookahead;
  Vec sums[Rows][Vectors] = {};
  auto step = [&](const T* values, int64_t at, bool is_whole) __attribute__((always_inline)) {
    ahead.next<kLines * Vectors * kLanes * sizeof(T)>();
    typename Math::Operand loaded[Vectors];
    UNROLLED for (int vector = 0; vector < Vectors; ++vector) {
      loaded[vector] = Math::read(values + vector * kLanes * kColumnWidth<T>, dims);
      if (!is_whole) loaded[vector] = Math::first_line(loaded[vector]);
    }
    UNROLLED for (int row = 0; row < Rows; ++row) {
      auto weight = Math::broadcast(weights + row * stride + at);
      UNROLLED for (int vector = 0; vector < Vectors; ++vector)
        sums[row][vector] = Math::accumulate(weight, loaded[vector], sums[row][vector]);
    }
  };
  auto values_at = [&](int64_t block, int64_t at) {
    return head.values(block) + (at - block * block_size) * dims + dim * kColumnWidth<T>;
  };
  const int64_t end = range.end / kLines * kLines;
  for (int64_t block = range.begin / block_size, at = range.begin / kLines * kLines; at < end; ++block) {
    const T* values = values_at(block, at);
    for (int64_t stop = std::min(end, (block + 1) * block_size); at < stop; at += kLines, values += kLines * dims)
      step(values, at, true);
  }
  if (end < range.end) step(values_at(end / block_size, end), end, false);
  UNROLLED for (int row = 0; row < Rows; ++row)
    UNROLLED for (int vector = 0; vector < Vectors; ++vector)
      store(mixes + row * Mix::size(dims) + Mix::kValues + dim + vector * kLanes, sums[row][vector]);
  lookahead = ahead;
}

constexpr int64_t kMostBandRows = 96;

// Takes a band's segments one by one. A tall band copies each, as operands, once for all its tiles, and meanwhile
// fetches all of the next.
template <class Math, class T> class Band {
  using Factor = typename Math::Factor;
  using Staged = typename Math::Staged;

 public:
  static bool suits(const BandShape& shape) {
    return shape.head_dim % Math::kLines == 0 && shape.block_size % Math::kLines == 0;
  }

  explicit Band(const BandShape& shape)
      : rows_(shape.rows), dims_(shape.head_dim), stride_(shape.segment_tokens + shape.slack()) {
    thread_local Buffer buffers[6];
    queries_ = buffers[0].hold<Factor>((rows_ + 1) * dims_), scores_ = buffers[1].hold<float>(kTileRows * stride_);
    weights_ = buffers[2].hold<Factor>(kTileRows * stride_);
    mixes_ = buffers[3].hold<float>(kTileRows * Mix::size(dims_));
    if (rows_ <= 2 * kTileRows) return;
    const int64_t blocks = shape.segment_tokens / shape.block_size;
    int64_t* in_order = buffers[4].hold<int64_t>(blocks);
    std::iota(in_order, in_order + blocks, 0);
    staged_ = {buffers[5].hold<Staged>(2 * shape.segment_tokens * dims_ + 4 * kLanes), in_order,
               2 * shape.block_size * dims_, shape.block_size, dims_};
  }

  bool fetches_whole_blocks() const { return staged_.base; }

  void set_query(int64_t row, const float* query, float scale) {
    const int64_t top = row / kTileRows * kTileRows, height = std::min<int64_t>(kTileRows, rows_ - top);
    Factor *scaled = queries_ + rows_ * dims_, *to = queries_ + top * dims_ + (row - top) * Math::kLines;
    for (int64_t dim = 0; dim < dims_; ++dim) narrow(query[dim] * scale, scaled + dim);
    for (int64_t dim = 0; dim < dims_; dim += Math::kLines)
      std::memcpy(to + dim * height, scaled + dim, Math::kLines * sizeof(Factor));
  }

  // `deliver(top, height, mixes)` gets a Mix for each row of a tile.
  template <class Deliver> void attend(const PagedHead<T>& head, const Segment& segment, const Deliver& deliver) {
    if (staged_.base) stage(head, segment.range);
    for (int64_t top = 0; top < rows_; top += kTileRows) {
      int64_t height = std::min<int64_t>(kTileRows, rows_ - top);
      if (segment.seen_by(top, height).is_empty())
        for (int64_t row = 0; row < height; ++row) Mix::clear(mixes_ + row * Mix::size(dims_));
      else
        with_constant_rows(height, [&](auto rows) {
          if (staged_.base) attend_tile<rows()>(staged_, segment, top, segment.later);
          else attend_tile<rows()>(head, segment, top, segment.values);
        });
      deliver(top, height, mixes_);
    }
  }

 private:
  template <int Rows, class Element>
  void attend_tile(const PagedHead<Element>& head, const Segment& segment, int64_t top, Lookahead& while_scoring) const {
    constexpr int kVectors = vectors_for(Rows);
    const Range range = segment.seen_by(top, Rows);
    score_keys<Math, Rows>(head, queries_ + top * dims_, range, while_scoring, scores_, stride_);
    for (int row = 0; row < Rows; ++row)
      weigh_scores<Math>(segment.seen[top + row], range, scores_ + row * stride_, weights_ + row * stride_,
                         mixes_ + row * Mix::size(dims_));
    int64_t dim = 0;
    for (; dim + kVectors * kLanes <= dims_; dim += kVectors * kLanes)
      mix_values<Math, Rows, kVectors>(head, dim, range, segment.later, weights_, stride_, mixes_);
    for (; dim < dims_; dim += 2 * kLanes)
      mix_values<Math, Rows, 2>(head, dim, range, segment.later, weights_, stride_, mixes_);
  }

  void stage(const PagedHead<T>& head, Range range) const {
    for (int64_t block = range.begin / head.block_size; block * head.block_size < range.end; ++block) {
      stage_lines(head.keys(block), dims_, head.block_size, staged_.keys(block));
      stage_lines(head.values(block), head.block_size, dims_, staged_.values(block));
    }
  }

  // What runs past the end of a line is replaced by the next.
  static void stage_lines(const T* from, int64_t lines, int64_t columns, Staged* to) {
    for (int64_t line = 0; line < lines; line += Math::kLines)
      for (int64_t column = 0; column < columns; column += kLanes) {
        auto operand = Math::read(from + line * columns + column, columns);
        std::memcpy(to + line * columns + column * Math::kLines, &operand, sizeof operand);
      }
  }

  const int64_t rows_, dims_, stride_;
  Factor *queries_, *weights_;
  float *scores_, *mixes_;
  PagedHead<Staged> staged_{};
};
