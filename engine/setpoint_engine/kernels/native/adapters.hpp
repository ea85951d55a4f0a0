// LoRA. A step's tokens are grouped by adapter, so that each adapter's weights are read once.
#pragma once
#include "linear.hpp"

// One adapter's part in one operation. That may join three projections, whose A matrices are stacked.
struct LowRank {
  Matrix shrink;     // no outputs if the adapter leaves this operation alone
  Matrix expand[3];  // no inputs for a projection that it leaves alone
};

class Adapters {
 public:
  // For each sequence, `of_sequence` has null or its adapter's part in each operation.
  Adapters(const LowRank* const* of_sequence, const int64_t* sequence_of, int64_t tokens) {
    if (!of_sequence) return;
    auto adapter = [&](int64_t token) { return of_sequence[sequence_of[token]]; };
    for (int64_t token = 0; token < tokens; ++token)
      if (adapter(token)) tokens_.push_back(token);
    std::stable_sort(tokens_.begin(), tokens_.end(), [&](auto a, auto b) { return std::less<>()(adapter(a), adapter(b)); });
    for (size_t at = 0; at < tokens_.size(); ++at) {
      const LowRank* parts = adapter(tokens_[at]);
      if (runs_.empty() || runs_.back().parts != parts || runs_.back().rows == kMostRows) runs_.push_back({parts, at, 0});
      ++runs_.back().rows;
    }
    deltas_.resize(tokens);
  }

  // What each token's adapter adds to this operation's `width` products, as Output takes it.
  const float* const* deltas(ThreadPool& pool, int64_t operation, const float* x, int64_t width) {
    if (runs_.empty()) return nullptr;
    int64_t stride = padded_row(width * sizeof(float)) / sizeof(float);
    float* all = memory_.hold<float>(tokens_.size() * stride);
    pool.run(runs_.size(), [&](int64_t index) {
      const Run& run = runs_[index];
      const LowRank& part = run.parts[operation];
      const int64_t* tokens = &tokens_[run.first];
      float* out = all + run.first * stride;
      for (int64_t row = 0; row < run.rows; ++row) deltas_[tokens[row]] = part.shrink.outputs ? out + row * stride : nullptr;
      if (!part.shrink.outputs) return;

      thread_local Buffer scratch;
      int64_t ranks = part.shrink.outputs;
      float* low = scratch.hold<float>(run.rows * ranks);
      multiply(part.shrink, run.rows, [&](int64_t row) { return x + tokens[row] * part.shrink.inputs; }, {low, ranks});
      for (const Matrix& expand : part.expand) {
        if (expand.outputs) multiply(expand, run.rows, [&](int64_t row) { return low + row * ranks; }, {out, stride});
        low += expand.inputs, out += expand.outputs;
      }
    });
    return deltas_.data();
  }

 private:
  static constexpr int64_t kMostRows = 2 * kTileRows;

  // Some of `tokens_` that have one adapter.
  struct Run {
    const LowRank* parts;
    size_t first;
    int64_t rows;
  };

  // On this thread alone: the matrices are too small to share out.
  template <class Source> static void multiply(const Matrix& weight, int64_t rows, const Source& source, Output output) {
    thread_local Buffer scratch;
    const Product& product = product_of(weight);
    int64_t row_bytes = product.row_bytes(weight.inputs);
    char* prepared = scratch.hold<char>(rows * row_bytes);
    for (int64_t row = 0; row < rows; ++row) product.prepare(source(row), weight.inputs, prepared + row * row_bytes);
    product.multiply(weight, 0, count_panels(weight, output), prepared, rows, output);
  }

  std::vector<int64_t> tokens_;
  std::vector<Run> runs_;
  std::vector<const float*> deltas_;
  Buffer memory_;
};
