// LoRA. Tokens go through their adapters' A matrices first. The B matrices are then multiplied tile by tile
// inside the base product, where their results are needed and their reading hides behind its arithmetic.
#pragma once
#include "linear.hpp"

// One adapter's part in one operation, which may join three projections. Each is padded to one rank.
struct LowRank {
  Matrix shrink;    // their A matrices side by side; no outputs if the adapter leaves this operation alone
  Matrix expand;    // their B matrices, laid out as the base weights are
  int64_t ends[3];  // of each projection's outputs

  int64_t rank() const { return expand.inputs; }
  int64_t row_bytes() const { return product_of(expand).row_bytes(rank()); }
};

class Adapters final : Deltas {
 public:
  // For each sequence, `of_sequence` has null or its adapter's part in each operation. Neighbours that have
  // the same adapter share its reading.
  Adapters(const LowRank* const* of_sequence, const int64_t* sequence_of, int64_t tokens) : tokens_(tokens) {
    for (int64_t token = 0; of_sequence && token < tokens; ++token) {
      const LowRank* parts = of_sequence[sequence_of[token]];
      if (runs_.empty() || runs_.back().parts != parts) runs_.push_back({parts, token, token});
      if (parts && (token - runs_.back().begin) % kRowsPerTask == 0) task_starts_.push_back(token);
      runs_.back().end = token + 1;
      run_of_.push_back(runs_.size() - 1);
    }
  }

  // Returns what to add to this operation's product, if anything. It lasts until the next call.
  const Deltas* shrink(ThreadPool& pool, int64_t operation, const float* x, bool is_gated) {
    operation_ = operation, is_gated_ = is_gated, room_ = 0;
    for (const Run& run : runs_)
      if (const LowRank* part = part_of(run)) room_ = std::max(room_, part->row_bytes());
    if (!room_) return nullptr;
    shrunk_ = memory_.hold<char>(3 * tokens_ * room_);
    pool.run(task_starts_.size(), [&](int64_t task) { shrink_rows(task_starts_[task], x); });
    return this;
  }

 private:
  static constexpr int64_t kRowsPerTask = 2 * kTileRows;

  struct Run {
    const LowRank* parts;
    int64_t begin, end;
  };

  const LowRank* part_of(const Run& run) const {
    return run.parts && run.parts[operation_].shrink.outputs ? run.parts + operation_ : nullptr;
  }

  // A token's row for one projection, as `expand` takes it.
  char* shrunk(const Run& run, int64_t projection, int64_t token, int64_t row_bytes) const {
    return shrunk_ + (projection * tokens_ + run.begin) * room_ + (token - run.begin) * row_bytes;
  }

  void shrink_rows(int64_t first, const float* x) const {
    const Run& run = runs_[run_of_[first]];
    const LowRank* part = part_of(run);
    if (!part) return;
    const Product& product = product_of(part->shrink);
    int64_t rows = std::min(kRowsPerTask, run.end - first), inputs = part->shrink.inputs, rank = part->rank();
    int64_t width = part->shrink.outputs, input_bytes = product.row_bytes(inputs), shrunk_bytes = part->row_bytes();
    thread_local Buffer prepared_memory, result_memory;
    char* prepared = prepared_memory.hold<char>(rows * input_bytes);
    Output output{result_memory.hold<float>(rows * width), width};
    for (int64_t row = 0; row < rows; ++row) product.prepare(x + (first + row) * inputs, inputs, prepared + row * input_bytes);
    product.multiply(part->shrink, 0, count_panels(part->shrink, output), prepared, rows, output);
    for (int64_t row = 0; row < rows; ++row)
      for (int64_t projection = 0; projection * rank < width; ++projection)
        product.prepare(output.at + row * width + projection * rank, rank, shrunk(run, projection, first + row, shrunk_bytes));
  }

  void add_to_tile(int64_t panel, int64_t first, int64_t rows, Vec (*sums)[2]) const override {
    for (int64_t token = first; token < first + rows;) {
      const Run& run = runs_[run_of_[token]];
      int64_t count = std::min(run.end, first + rows) - token;
      if (const LowRank* part = part_of(run)) expand(*part, run, panel, token, count, sums + (token - first));
      token += count;
    }
  }

  // A panel may hold outputs of several projections. Each multiplies all of it, and keeps its own lanes.
  void expand(const LowRank& part, const Run& run, int64_t panel, int64_t token, int64_t rows, Vec (*sums)[2]) const {
    const Product& product = product_of(part.expand);
    int64_t row_bytes = part.row_bytes(), left = panel * (is_gated_ ? kLanes : 2 * kLanes);
    int64_t starts[2] = {left, left + (is_gated_ ? part.ends[0] : kLanes)};
    for (int64_t projection = 0, begin = 0; projection < 3 && part.ends[projection]; begin = part.ends[projection++]) {
      int64_t end = part.ends[projection];
      if (end <= starts[0] || begin >= starts[1] + kLanes) continue;
      Vec deltas[kTileRows][2];
      product.tile(part.expand, panel, shrunk(run, projection, token, row_bytes), rows, deltas);
      for (int half = 0; half < 2; ++half) {
        if (end <= starts[half] || begin >= starts[half] + kLanes) continue;
        Ints columns = lane_numbers() + int32_t(starts[half]);
        Ints is_its = (columns >= int32_t(begin)) & (columns < int32_t(end));
        for (int64_t row = 0; row < rows; ++row) sums[row][half] += (Vec)((Ints)deltas[row][half] & is_its);
      }
    }
  }

  int64_t tokens_;
  std::vector<Run> runs_;
  std::vector<int64_t> run_of_, task_starts_;
  Buffer memory_;
  // Of the operation in hand.
  int64_t operation_ = 0, room_ = 0;  // the bytes that `shrunk_` has for each token and projection
  bool is_gated_ = false;
  char* shrunk_ = nullptr;
};
