// Shares a step's attention out among threads.
//
// Positions are cut into fixed segments, and a row's result is its segments' mixes merged in order. So it is the
// same whichever rows share its tile, and however many threads share its context.
#pragma once
#include <vector>

#include "attention.hpp"
#include "threads.hpp"

struct Queries {
  const float* qkv;  // [token, qkv_size]
  float* out;        // [token, head, dim]
  const int64_t *positions, *query_starts;
  int64_t sequences, qkv_size, heads, kv_heads, head_dim, block_size;
  int64_t window;  // 0 for no limit
  float scale;
};

// T is the type of the cache.
template <class T> class Attender {
 public:
  explicit Attender(ThreadPool& pool) : pool_(pool) {}

  // `head_of(sequence, kv_head)` gives a PagedHead.
  template <class HeadOf> void run(const Queries& queries, const HeadOf& head_of) {
    bool is_planned = !pieces_.empty() && queries.window == queries_.window;  // by an earlier layer
    queries_ = queries;
    if (!is_planned) plan();
    pool_.run(task_starts_.size() - 1, [&](int64_t task) {
      for (int64_t index = task_starts_[task], last = task_starts_[task + 1] - 1; index <= last; ++index) {
        const Piece &piece = pieces_[index], &next = pieces_[std::min(index + 1, last)];
        with_band(piece.rows, [&](auto&& band) {
          attend_piece(band, piece, head_of(piece.sequence, piece.kv_head), next, head_of(next.sequence, next.kv_head));
        });
      }
    });
    if (!divided_.empty()) pool_.run(divided_.size(), [&](int64_t index) { gather(divided_[index]); });
  }

 private:
  static constexpr int64_t kSegmentTokens = 128, kTasksPerThread = 8, kWhole = -1;

  // Some segments for a band of rows.
  struct Piece {
    int64_t sequence, kv_head, first_row, rows;
    Range segments;
    int64_t first_mix = kWhole;  // where a part of a band's context leaves its [segment, row] mixes

    int64_t length() const { return segments.end - segments.begin; }
    int64_t cost() const { return length() * (rows + kTileRows / 2); }  // reading KV costs a few rows' work
  };

  template <class Body> void with_band(int64_t rows, const Body& body) const {
    const BandShape shape{rows, queries_.head_dim, queries_.block_size, segment_tokens_};
    if constexpr (kPairsBFloat16 && std::is_same_v<T, BFloat16>)
      if (Band<PairedMath, T>::suits(shape)) return body(Band<PairedMath, T>(shape));
    body(Band<FloatMath, T>(shape));
  }

  int64_t group() const { return queries_.heads / queries_.kv_heads; }

  Range seen_by(int64_t row) const {
    int64_t end = queries_.positions[row / group()] + 1;
    return {queries_.window ? std::max<int64_t>(0, end - queries_.window) : 0, end};
  }

  Range seen_by(const Piece& piece) const {
    return {seen_by(piece.first_row).begin, seen_by(piece.first_row + piece.rows - 1).end};
  }

  void plan() {
    segment_blocks_ = ceil_div(kSegmentTokens, queries_.block_size);
    segment_tokens_ = segment_blocks_ * queries_.block_size, mix_size_ = Mix::size(queries_.head_dim);

    std::vector<Piece> bands;
    int64_t total = 0;
    for (int64_t sequence = 0; sequence < queries_.sequences; ++sequence) {
      int64_t begin = queries_.query_starts[sequence] * group(), end = queries_.query_starts[sequence + 1] * group();
      for (int64_t kv_head = 0; kv_head < queries_.kv_heads; ++kv_head)
        for (int64_t first = begin; first < end; first += kMostBandRows) {
          Piece band{sequence, kv_head, first, std::min(kMostBandRows, end - first), {}};
          Range seen = seen_by(band);
          band.segments = {seen.begin / segment_tokens_, ceil_div(seen.end, segment_tokens_)};
          bands.push_back(band), total += band.cost();
        }
    }
    int64_t share = ceil_div(total, pool_.size() > 1 ? kTasksPerThread * pool_.size() : 1);
    divide(bands, share);
    task_starts_.assign(1, 0);
    for (int64_t index = 0, cost = 0, count = pieces_.size(); index < count; ++index)
      if ((cost += pieces_[index].cost()) >= share || index + 1 == count) task_starts_.push_back(index + 1), cost = 0;
  }

  // Cuts up the context of each band that is well over a task's share, while there is room for the mixes.
  void divide(const std::vector<Piece>& bands, int64_t share) {
    constexpr int64_t kMostBytes = 16 << 20;
    pieces_.clear(), divided_.clear();
    int64_t mixes = 0;
    for (Piece band : bands) {
      int64_t length = band.length(), parts = std::min(length / 2, band.cost() / share);
      if (parts < 2 || (mixes + length * band.rows) * mix_size_ * int64_t(sizeof(float)) > kMostBytes) {
        pieces_.push_back(band);
        continue;
      }
      band.first_mix = mixes, mixes += length * band.rows;
      divided_.push_back(band);
      for (int64_t part = 0; part < parts; ++part) {
        int64_t skipped = length * part / parts;
        Piece& piece = pieces_.emplace_back(band);
        piece.segments = {band.segments.begin + skipped, band.segments.begin + length * (part + 1) / parts};
        piece.first_mix += skipped * band.rows;
      }
    }
    mixes_ = memory_.hold<float>(mixes * mix_size_);
  }

  // Over a part of each block that the piece sees of this segment.
  Lookahead lookahead(const Piece& piece, const PagedHead<T>& head, int64_t segment, int64_t offset,
                      int64_t elements) const {
    Range seen = seen_by(piece).within(segment * segment_tokens_, segment_tokens_);
    return {head.from_block(segment * segment_blocks_), seen.begin / head.block_size, (seen.end - 1) / head.block_size,
            offset, elements};
  }

  // While keys are scored their values arrive, and while those are mixed, the next segment's keys.
  template <class Math>
  void attend_piece(Band<Math, T>& band, const Piece& piece, const PagedHead<T>& head, const Piece& next,
                    const PagedHead<T>& next_head) const {
    const int64_t rows = piece.rows, half = head.block_size * head.head_dim;
    const int64_t fetched = band.fetches_whole_blocks() ? 2 * half : half;
    const bool is_whole = piece.first_mix == kWhole;
    thread_local Buffer buffers[2];
    float* merged = buffers[0].hold<float>(rows * mix_size_);
    Range *seen = buffers[1].hold<Range>(2 * rows), *visible = seen + rows;
    for (int64_t row = 0; row < rows; ++row) {
      const float* token = queries_.qkv + (piece.first_row + row) / group() * queries_.qkv_size;
      band.set_query(row, token + head_at(piece, row), queries_.scale);
      seen[row] = seen_by(piece.first_row + row);
      Mix::clear(merged + row * mix_size_);
    }

    for (int64_t segment = piece.segments.begin; segment < piece.segments.end; ++segment) {
      for (int64_t row = 0; row < rows; ++row) visible[row] = seen[row].within(segment * segment_tokens_, segment_tokens_);
      Lookahead values = lookahead(piece, head, segment, half, half);
      Lookahead later = segment + 1 < piece.segments.end ? lookahead(piece, head, segment + 1, 0, fetched)
                                                         : lookahead(next, next_head, next.segments.begin, 0, fetched);
      auto deliver = [&](int64_t top, int64_t height, const float* mixes) {
        if (is_whole)
          for (int64_t row = 0; row < height; ++row)
            Mix::merge(merged + (top + row) * mix_size_, mixes + row * mix_size_, mix_size_);
        else
          std::copy_n(mixes, height * mix_size_,
                      mixes_ + (piece.first_mix + (segment - piece.segments.begin) * rows + top) * mix_size_);
      };
      band.attend(head.from_block(segment * segment_blocks_),
                  {visible, {visible[0].begin, visible[rows - 1].end}, values, later}, deliver);
    }
    for (int64_t row = 0; is_whole && row < rows; ++row) finish(piece, row, merged + row * mix_size_);
  }

  void gather(const Piece& band) const {
    for (int64_t row = 0; row < band.rows; ++row) {
      float* merged = mixes_ + (band.first_mix + row) * mix_size_;
      for (int64_t segment = 1; segment < band.length(); ++segment)
        Mix::merge(merged, merged + segment * band.rows * mix_size_, mix_size_);
      finish(band, row, merged);
    }
  }

  // Where a row's head starts, among its token's.
  int64_t head_at(const Piece& piece, int64_t row) const {
    return (piece.kv_head * group() + (piece.first_row + row) % group()) * queries_.head_dim;
  }

  void finish(const Piece& piece, int64_t row, const float* mix) const {
    int64_t dims = queries_.head_dim;
    float* out = queries_.out + (piece.first_row + row) / group() * queries_.heads * dims + head_at(piece, row);
    for (int64_t dim = 0; dim < dims; dim += kLanes)
      store(out + dim, load(mix + Mix::kValues + dim) / mix[Mix::kTotal], dims - dim);
  }

  ThreadPool& pool_;
  Queries queries_{};
  int64_t segment_blocks_ = 0, segment_tokens_ = 0, mix_size_ = 0;
  std::vector<Piece> pieces_, divided_;  // the second has the bands that are in several pieces
  std::vector<int64_t> task_starts_;
  Buffer memory_;
  float* mixes_ = nullptr;
};
