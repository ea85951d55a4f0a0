// Matrix multiplies in any format, shared out among threads.
#pragma once
#include <memory>
#include <vector>

#include "bfloat16.hpp"
#include "int8.hpp"
#include "quantized.hpp"
#include "threads.hpp"

// What one format of weights does.
struct Product {
  int64_t (*row_bytes)(int64_t inputs);
  void (*prepare)(const float* x, int64_t inputs, char* row);
  void (*multiply)(const Matrix& weight, int64_t begin, int64_t end, const char* x, int64_t rows, Output output);
  void (*unpack_row)(const Matrix& weight, int64_t row, float* out);

  template <class P> static constexpr Product of() {
    return {P::row_bytes, P::prepare, multiply_panels<P>, P::unpack_row};
  }
};

// Not inside a function, where the linker would make all builds that one process loads share it.
constexpr Product kByFormat[] = {
    Product::of<FloatProduct<float>>(),
    Product::of<std::conditional_t<kPairsBFloat16, PairedProduct, FloatProduct<BFloat16>>>(),
    Product::of<FloatProduct<Float16>>(),
    Product::of<Int8Product>(),
    Product::of<QuantizedProduct<Int4Codec>>(),
    Product::of<QuantizedProduct<Int8Codec>>(),
    Product::of<QuantizedProduct<Float8Codec>>(),
};

INLINE const Product& product_of(const Matrix& weight) { return kByFormat[weight.format]; }

inline int64_t count_panels(const Matrix& weight, const Output& output) {
  return ceil_div(weight.outputs, output.is_gated() ? kLanes : 2 * kLanes);
}

// Memory that one operation after another reuses. Growing it loses what it held.
class Buffer {
 public:
  template <class T> T* hold(int64_t count) {
    if (int64_t lines = ceil_div(count * sizeof(T), sizeof(Line)); lines > lines_) {
      memory_.reset();
      memory_.reset(new Line[lines]);
      lines_ = lines;
    }
    return reinterpret_cast<T*>(memory_.get());
  }

 private:
  struct alignas(64) Line { char bytes[64]; };
  std::unique_ptr<Line[]> memory_;
  int64_t lines_ = -1;
};

template <class Body> void for_each_row(ThreadPool& pool, int64_t rows, const Body& body) {
  constexpr int64_t kRowsPerTask = 4;
  pool.run(ceil_div(rows, kRowsPerTask), [&](int64_t task) {
    for (int64_t row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) body(row);
  });
}

// A run of rows, and the matrix that they go through. A linear is one job, and routed experts are many.
struct Job {
  const Matrix* weight;
  int64_t first, rows;
};

class Multiplier {
 public:
  explicit Multiplier(ThreadPool& pool) : pool_(pool) {}

  // The jobs' runs lie end to end. `source(row)` gives a row's activations.
  template <class Source> void run(const Job* jobs, int64_t count, const Source& source, const Output& output) {
    plan(jobs, count, output);
    char* prepared = prepared_.hold<char>(starts_.back());
    for_each_row(pool_, jobs[count - 1].first + jobs[count - 1].rows, [&](int64_t row) {
      const Job* job = std::partition_point(jobs, jobs + count, [&](const Job& each) { return each.first <= row; }) - 1;
      const Product& product = product_of(*job->weight);
      char* to = prepared + starts_[job - jobs] + (row - job->first) * product.row_bytes(job->weight->inputs);
      product.prepare(source(row), job->weight->inputs, to);
    });
    pool_.run(tasks_.size(), [&](int64_t index) {
      const Task& task = tasks_[index];
      product_of(*task.job.weight)
          .multiply(*task.job.weight, task.begin, task.end, prepared + task.start, task.job.rows,
                    output.from_row(task.job.first));
    });
  }

  void run(const Matrix& weight, const float* x, int64_t rows, const Output& output) {
    Job job{&weight, 0, rows};
    run(&job, 1, [&](int64_t row) { return x + row * weight.inputs; }, output);
  }

 private:
  // Some panels, for a band of rows whose prepared form begins at `start`.
  struct Task {
    Job job;
    int64_t start, begin, end;
  };

  void plan(const Job* jobs, int64_t count, const Output& output) {
    constexpr int64_t kBandBytes = 256 << 10;  // a band of activations stays in L2 while the panels pass over it
    starts_.assign(1, 0);
    tasks_.clear();
    for (const Job* job = jobs; job < jobs + count; ++job) {
      int64_t row_bytes = product_of(*job->weight).row_bytes(job->weight->inputs);
      int64_t panels = count_panels(*job->weight, output), start = starts_.back();
      int64_t bands = ceil_div(job->rows, std::max<int64_t>(4, kBandBytes / (row_bytes * kTileRows)) * kTileRows);
      int64_t band = ceil_div(job->rows, bands * kTileRows) * kTileRows;
      int64_t wanted = pool_.size() * (job->rows > kTileRows ? 6 : 3);
      int64_t groups = std::min(panels, std::max<int64_t>(2, ceil_div(wanted, count)));
      for (int64_t first = 0; first < job->rows; first += band)
        for (int64_t group = 0; group < groups; ++group)
          tasks_.push_back({{job->weight, job->first + first, std::min(band, job->rows - first)},
                            start + first * row_bytes, panels * group / groups, panels * (group + 1) / groups});
      starts_.push_back(start + job->rows * row_bytes);
    }
  }

  ThreadPool& pool_;
  Buffer prepared_;
  std::vector<int64_t> starts_;  // of each job's prepared rows, and then their end
  std::vector<Task> tasks_;
};
