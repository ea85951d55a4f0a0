// LoRA. Tokens go through their adapters' A matrices first. The B matrices are then multiplied tile by tile
// inside the base product, where their results are needed and their reading hides behind its arithmetic.
#pragma once
#include "linear.hpp"

// A matrix too thin for panels: [vector of outputs, input, lane], its inputs padded to a multiple of 8.
struct Strips {
  const void* at;
  int64_t vectors, inputs;
};

// One adapter's part in one operation, which may join three projections.
struct LowRank {
  Strips shrink;  // their A matrices side by side; no vectors if the adapter leaves this operation alone
  struct Expand {
    Strips strips;         // padded so that its vectors line up with the base product's
    int64_t first_vector;  // among those
    int64_t first_rank;    // among the outputs of `shrink`
  } expand[3];
};

// T is the type of the adapters' weights.
template <class T> class Adapters final : Deltas {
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
  const Deltas* shrink(ThreadPool& pool, int64_t operation, const Matrix& base, const float* x, bool is_gated) {
    operation_ = operation, gate_vectors_ = is_gated ? ceil_div(base.outputs, kLanes) : 0, ranks_ = 0;
    for (const Run& run : runs_)
      if (run.parts) ranks_ = std::max(ranks_, run.parts[operation].shrink.vectors * kLanes);
    if (!ranks_) return nullptr;
    shrunk_ = memory_.hold<Input>(tokens_ * ranks_);
    pool.run(task_starts_.size(), [&](int64_t task) { shrink_rows(task_starts_[task], x, base.inputs); });
    return this;
  }

 private:
  static constexpr bool kIsPaired = kPairsBFloat16 && std::is_same_v<T, BFloat16>;
  static constexpr int64_t kRowsPerTask = 8, kInputsPerStep = kIsPaired ? 2 : 1, kPrefetchBytes = 2048;
  using Input = std::conditional_t<kIsPaired, BFloat16, float>;
  using Rows = std::conditional_t<kIsPaired, PairedProduct, FloatRows>;

  struct Run {
    const LowRank* parts;
    int64_t begin, end;
  };

  // One vector of outputs for one row. The first row to read a strip fetches what comes after it.
  static INLINE Vec multiply(const Strips& strips, int64_t vector, const Input* x, bool is_first) {
    const T* weights = static_cast<const T*>(strips.at) + vector * strips.inputs * kLanes;
    Vec sums[4] = {};
    for (const Input* end = x + strips.inputs; x < end;) {
      UNROLLED for (Vec& sum : sums) {
        if (is_first) __builtin_prefetch(reinterpret_cast<const char*>(weights) + kPrefetchBytes);
        if constexpr (kIsPaired) sum = multiply_add_pairs(read_as<uint32_t>(x) - Words{}, read_as<Words>(weights), sum);
        else sum = multiply_add(splat(*x), load(weights), sum);
        x += kInputsPerStep, weights += kInputsPerStep * kLanes;
      }
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  void shrink_rows(int64_t first, const float* x, int64_t inputs) const {
    const Run& run = runs_[run_of_[first]];
    const Strips& strips = run.parts[operation_].shrink;
    if (!strips.vectors) return;
    int64_t rows = std::min(kRowsPerTask, run.end - first);
    thread_local Buffer scratch;
    Input* prepared = scratch.hold<Input>(rows * strips.inputs);
    for (int64_t row = 0; row < rows; ++row) {
      Input* to = prepared + row * strips.inputs;
      Rows::prepare(x + (first + row) * inputs, inputs, reinterpret_cast<char*>(to));
      std::fill(to + inputs, to + strips.inputs, Input{});
    }
    for (int64_t vector = 0; vector < strips.vectors; ++vector)
      for (int64_t row = 0; row < rows; ++row) {
        float result[kLanes];
        store(result, row ? multiply(strips, vector, prepared + row * strips.inputs, false)
                          : multiply(strips, vector, prepared, true));
        Rows::prepare(result, kLanes, reinterpret_cast<char*>(shrunk_ + (first + row) * ranks_ + vector * kLanes));
      }
  }

  void add_to_tile(int64_t panel, int64_t first, int64_t rows, Vec (*sums)[2]) const override {
    int64_t vectors[2] = {gate_vectors_ ? panel : 2 * panel, gate_vectors_ ? gate_vectors_ + panel : 2 * panel + 1};
    for (int64_t begin = first, end; begin < first + rows; begin = end) {
      const Run& run = runs_[run_of_[begin]];
      end = std::min(run.end, first + rows);
      if (!run.parts) continue;
      for (const LowRank::Expand& expand : run.parts[operation_].expand)
        for (int half = 0; half < 2; ++half) {
          const Strips strips = expand.strips;
          int64_t vector = vectors[half] - expand.first_vector;
          if (vector < 0 || vector >= strips.vectors) continue;
          const Input* x = shrunk_ + begin * ranks_ + expand.first_rank;
          sums[begin - first][half] += multiply(strips, vector, x, true);
          for (int64_t token = begin + 1; token < end; ++token)
            sums[token - first][half] += multiply(strips, vector, x += ranks_, false);
        }
    }
  }

  int64_t tokens_;
  std::vector<Run> runs_;
  std::vector<int64_t> run_of_, task_starts_;
  Buffer memory_;
  // Of the operation in hand.
  int64_t operation_ = 0, gate_vectors_ = 0, ranks_ = 0;
  Input* shrunk_ = nullptr;  // [token, ranks_]
};
