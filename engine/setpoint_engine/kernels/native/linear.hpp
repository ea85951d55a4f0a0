// Matrix multiplies in any format, shared out among threads.
#pragma once
#include <vector>

#include "amx.hpp"
#include "integers.hpp"
#include "quantized.hpp"
#include "rounded.hpp"
#include "threads.hpp"

// What one format of weights does.
struct Product {
  using Multiply = void (*)(const Matrix& weight, int64_t begin, int64_t end, const char* x, int64_t rows, Output output);

  int64_t tile_rows;
  int64_t (*panel_bytes)(int64_t inputs);
  void (*pack)(const Matrix& weight, const StoredRows& stored, char* panel);
  int64_t (*row_bytes)(int64_t inputs);
  void (*prepare)(const float* x, int64_t inputs, char* row);
  Multiply multiply;
  void (*unpack_row)(const Matrix& weight, int64_t row, float* out);
  Multiply on_amx = nullptr;  // gives the same bits
  int64_t most_vector_rows = 0;

  bool takes_amx(const Matrix& weight, int64_t rows) const { return weight.onednn && on_amx && rows > most_vector_rows; }

  template <class P, bool HasAmx = false> static constexpr Product of() {
    Product product{P::kRows, P::panel_bytes, P::pack, P::row_bytes, P::prepare, multiply_panels<P>, P::unpack_row};
    if constexpr (HasAmx) product.on_amx = multiply_on_amx<P>, product.most_vector_rows = P::kMostVectorRows;
    return product;
  }
};

// Not inside a function, where the linker would make all builds that one process loads share it.
constexpr Product kByFormat[] = {
    Product::of<FloatProduct<float>>(),
    Product::of<std::conditional_t<kPairsBFloat16, PairedProduct, FloatProduct<BFloat16>>>(),
    Product::of<FloatProduct<Float16>>(),
    Product::of<std::conditional_t<kPairsBFloat16, AmxBFloat16Product, FloatProduct<BFloat16>>, kPairsBFloat16>(),
    Product::of<ByteProduct, kPairsBFloat16>(),
    Product::of<NibbleProduct, kPairsBFloat16>(),
    Product::of<BlockProduct<Nibbles>>(),
    Product::of<BlockProduct<Bytes>>(),
    Product::of<QuantizedProduct<Int4Codec>>(),
    Product::of<QuantizedProduct<Int8Codec>>(),
    Product::of<QuantizedProduct<Float8Codec>>(),
};

INLINE const Product& product_of(const Matrix& weight) { return kByFormat[weight.format]; }

inline int64_t count_panels(const Matrix& weight, const Output& output) {
  return ceil_div(weight.outputs, output.is_gated() ? kLanes : 2 * kLanes);
}

template <class Body> void for_each_row(ThreadPool& pool, int64_t rows, const Body& body) {
  // Where there are enough, as many as share a block of KV and its cache lines.
  const int64_t each = rows >= 64 * pool.size() ? 16 : 4;
  pool.run(ceil_div(rows, each), [&](int64_t task) {
    for (int64_t row = task * each; row < std::min(rows, (task + 1) * each); ++row) body(row);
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
    char* prepared = prepared_.hold<char>(starts_.back() + spare_bytes_);
    for_each_row(pool_, jobs[count - 1].first + jobs[count - 1].rows, [&](int64_t row) {
      const Job* job = std::partition_point(jobs, jobs + count, [&](const Job& each) { return each.first <= row; }) - 1;
      const Product& product = product_of(*job->weight);
      char* to = prepared + starts_[job - jobs] + (row - job->first) * product.row_bytes(job->weight->inputs);
      product.prepare(in_order(*job->weight, source(row)), job->weight->inputs, to);
    });
    pool_.run(tasks_.size(), [&](int64_t index) {
      const Task& task = tasks_[index];
      task.multiply(*task.job.weight, task.begin, task.end, prepared + task.start, task.job.rows,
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
    Product::Multiply multiply;
    int64_t start, begin, end;
  };

  static const float* in_order(const Matrix& weight, const float* x) {
    if (!weight.order) return x;
    thread_local Buffer scratch;
    float* ordered = scratch.hold<float>(weight.inputs);
    for (int64_t place = 0; place < weight.inputs; ++place) ordered[place] = x[weight.order[place]];
    return ordered;
  }

  // A band of activations stays in L2 while the panels pass over it.
  static int64_t band_rows(const Job& job) {
    constexpr int64_t kBandBytes = 256 << 10;
    const Product& product = product_of(*job.weight);
    int64_t row_bytes = product.row_bytes(job.weight->inputs), tile = product.tile_rows;
    int64_t most = std::max(4 * tile, kBandBytes / row_bytes);
    if (product.takes_amx(*job.weight, job.rows))
      tile = AmxTiles::kMostHeight, most = std::max(kAmxBandRows, kAmxBandBytes / row_bytes);
    return round_up(ceil_div(job.rows, ceil_div(job.rows, most / tile * tile)), tile);
  }

  // Each task takes a share of what is left, so the first are long runs through memory, and the threads end together.
  void plan(const Job* jobs, int64_t count, const Output& output) {
    starts_.assign(1, 0), tasks_.clear(), spare_bytes_ = 0;
    int64_t left = 0;
    for (const Job* job = jobs; job < jobs + count; ++job)
      left += ceil_div(job->rows, band_rows(*job)) * count_panels(*job->weight, output);
    for (const Job* job = jobs; job < jobs + count; ++job) {
      const Matrix& weight = *job->weight;
      const Product& product = product_of(weight);
      const int64_t row_bytes = product.row_bytes(weight.inputs), panels = count_panels(weight, output);
      for (int64_t first = 0, band = band_rows(*job); first < job->rows; first += band) {
        const int64_t rows = std::min(band, job->rows - first);
        const bool is_amx = product.takes_amx(weight, rows), is_sliced = is_amx && rows * row_bytes > kAmxBandBytes;
        if (is_amx) spare_bytes_ = std::max(spare_bytes_, AmxTiles::kMostHeight * row_bytes);
        const int64_t unit = is_sliced ? std::min(kAmxSlicedPanels, ceil_div(panels, pool_.size())) : kMostStreams;
        for (int64_t begin = 0, size; begin < panels; begin += size, left -= size) {
          size = ceil_div(left, 2 * pool_.size() - 1);
          size = std::min(panels - begin, size > unit ? size / unit * unit : is_sliced ? unit : size);
          tasks_.push_back({{&weight, job->first + first, rows}, is_amx ? product.on_amx : product.multiply,
                            starts_.back() + first * row_bytes, begin, begin + size});
        }
      }
      starts_.push_back(starts_.back() + job->rows * row_bytes);
    }
  }

  ThreadPool& pool_;
  Buffer prepared_;
  std::vector<int64_t> starts_;  // of each job's prepared rows, and then their end
  std::vector<Task> tasks_;
  int64_t spare_bytes_ = 0;
};
