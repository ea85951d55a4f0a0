// All of a step's layers in one call, so that Python's lock is free for HTTP throughout.
// reference.py is the same computation in PyTorch. The structs are mirrored in library.py.
#include "attention.hpp"
#include "bfloat16.hpp"
#include "int8.hpp"
#include "linear.hpp"

enum DType : int64_t { kFloat32, kBFloat16, kFloat16 };

struct Layer {
  const float *attention_norm, *mlp_norm;
  const float *query_norm, *key_norm;  // null in most families
  Linear qkv, out, gate_up, down;
  int64_t window;  // 0 for no limit
};

struct Model {
  const Layer* layers;
  const float* final_norm;
  const float* rotations;  // [position, cos then sin]
  Linear head;
  int64_t dtype, num_layers, hidden_size, num_heads, num_kv_heads, head_dim, rank;
  double norm_eps;
  volatile int64_t layers_run;
};

struct Step {
  float *hidden, *workspace;
  void* cache;
  const int64_t *positions, *sequence_of, *query_starts, *block_starts, *blocks;
  int64_t tokens, sequences, block_size;
  bool (*sum_over_ranks)();  // of `hidden`; false if it failed. Null for a model that is whole.
};

namespace {

void rms_norm(const float* x, const float* weight, int64_t size, float eps, float* out) {
  Vec squares{};
  for (int64_t i = 0; i < size; i += kLanes) {
    Vec value = load(x + i, size - i);
    squares = multiply_add(value, value, squares);
  }
  float scale = 1 / std::sqrt(sum_lanes(squares) / size + eps);
  for (int64_t i = 0; i < size; ++i) out[i] = x[i] * scale * weight[i];
}

void rotate(float* head, const float* rotation, int64_t half) {
  for (int64_t i = 0; i < half; ++i) {
    float a = head[i], b = head[half + i], cos = rotation[i], sin = rotation[half + i];
    head[i] = a * cos - b * sin;
    head[half + i] = b * cos + a * sin;
  }
}

template <class T> constexpr bool kIsPaired = kPairsBFloat16 && std::is_same_v<T, BFloat16>;

template <class T>
void linear(ThreadPool& pool, const Linear& weight, Epilogue epilogue, const float* x, int64_t rows, float* out) {
  if (weight.scales) multiply(pool, Int8Product(pool, weight, x, rows), weight, epilogue, rows, out);
  else if constexpr (kIsPaired<T>) multiply(pool, PairedProduct(pool, weight, x, rows), weight, epilogue, rows, out);
  else multiply(pool, FloatProduct<T>{weight, x}, weight, epilogue, rows, out);
}

void normalise(ThreadPool& pool, const Model& model, const float* weight, const float* x, int64_t rows, float* out) {
  int64_t size = model.hidden_size;
  for_each_row(pool, rows, [&](int64_t row) { rms_norm(x + row * size, weight, size, model.norm_eps, out + row * size); });
}

template <class T> class Forward {
 public:
  Forward(ThreadPool& pool, Model& model, const Step& step)
      : pool_(pool), model_(model), step_(step), group_(model.num_heads / model.num_kv_heads),
        qkv_size_(model.layers[0].qkv.outputs), normed_(step.workspace),
        qkv_(normed_ + step.tokens * model.hidden_size), attended_(qkv_ + step.tokens * qkv_size_),
        gated_(attended_ + step.tokens * model.num_heads * model.head_dim) {
    for (int64_t sequence = 0; sequence < step.sequences; ++sequence) {
      int64_t end = step.query_starts[sequence + 1] * group_;
      for (int64_t kv_head = 0; kv_head < model.num_kv_heads; ++kv_head)
        for (int64_t first = step.query_starts[sequence] * group_; first < end; first += kTileRows)
          tiles_.push_back({sequence, kv_head, first, std::min<int64_t>(kTileRows, end - first)});
    }
  }

  void run() {
    int64_t tokens = step_.tokens;
    for (int64_t index = 0; index < model_.num_layers; ++index) {
      const Layer& layer = model_.layers[index];
      normalise(pool_, model_, layer.attention_norm, step_.hidden, tokens, normed_);
      linear<T>(pool_, layer.qkv, Epilogue::kStore, normed_, tokens, qkv_);
      for_each_row(pool_, tokens, [&](int64_t token) { rotate_and_cache(index, token); });
      pool_.run(tiles_.size(), [&](int64_t tile) { attend_tile(index, tiles_[tile]); });
      if (!add_to_residual(layer.out, attended_)) return;

      normalise(pool_, model_, layer.mlp_norm, step_.hidden, tokens, normed_);
      linear<T>(pool_, layer.gate_up, Epilogue::kGate, normed_, tokens, gated_);
      if (!add_to_residual(layer.down, gated_)) return;
      model_.layers_run = model_.layers_run + 1;
    }
  }

 private:
  // Rows count (token, query head within the KV head's group) pairs.
  struct Tile { int64_t sequence, kv_head, first_row, rows; };

  // Only the first rank keeps the residual, so that the sum counts it once.
  bool add_to_residual(const Linear& weight, const float* x) {
    linear<T>(pool_, weight, model_.rank ? Epilogue::kStore : Epilogue::kAddToResidual, x, step_.tokens, step_.hidden);
    return !step_.sum_over_ranks || step_.sum_over_ranks();
  }

  PagedHead<T> paged_head(int64_t layer, int64_t sequence, int64_t kv_head) const {
    int64_t head_size = 2 * step_.block_size * model_.head_dim;
    return {static_cast<T*>(step_.cache) + (layer * model_.num_kv_heads + kv_head) * head_size,
            step_.blocks + step_.block_starts[sequence], model_.num_layers * model_.num_kv_heads * head_size,
            step_.block_size, model_.head_dim};
  }

  void rotate_and_cache(int64_t index, int64_t token) const {
    const Layer& layer = model_.layers[index];
    int64_t size = model_.head_dim, position = step_.positions[token];
    float* heads = qkv_ + token * qkv_size_;
    for (int64_t head = 0; head < model_.num_heads + model_.num_kv_heads; ++head) {
      float* at = heads + head * size;
      if (const float* norm = head < model_.num_heads ? layer.query_norm : layer.key_norm)
        rms_norm(at, norm, size, model_.norm_eps, at);
      rotate(at, model_.rotations + position * size, size / 2);
    }
    int64_t block = position / step_.block_size, slot = position % step_.block_size;
    for (int64_t kv_head = 0; kv_head < model_.num_kv_heads; ++kv_head) {
      PagedHead<T> paged = paged_head(index, step_.sequence_of[token], kv_head);
      const float *key = heads + (model_.num_heads + kv_head) * size, *value = key + model_.num_kv_heads * size;
      T *keys = paged.keys(block) + slot, *values = paged.values(block) + slot * size;
      for (int64_t dim = 0; dim < size; ++dim) narrow(key[dim], keys + dim * paged.block_size);
      for (int64_t dim = 0; dim < size; ++dim) narrow(value[dim], values + dim);
    }
  }

  void attend_tile(int64_t index, const Tile& tile) const {
    int64_t window = model_.layers[index].window;
    QueryRow rows[kTileRows];
    for (int64_t i = 0; i < tile.rows; ++i) {
      int64_t token = (tile.first_row + i) / group_, head = tile.kv_head * group_ + (tile.first_row + i) % group_;
      int64_t end = step_.positions[token] + 1;
      rows[i] = {qkv_ + token * qkv_size_ + head * model_.head_dim,
                 attended_ + (token * model_.num_heads + head) * model_.head_dim,
                 window ? std::max<int64_t>(0, end - window) : 0, end};
    }
    PagedHead<T> paged = paged_head(index, tile.sequence, tile.kv_head);
    with_constant_rows(tile.rows, [&](auto constant) { attend<constant()>(paged, rows); });
  }

  ThreadPool& pool_;
  Model& model_;
  const Step& step_;
  int64_t group_, qkv_size_;
  float *normed_, *qkv_, *attended_, *gated_;
  std::vector<Tile> tiles_;
};

template <class Body> void with_dtype(const Model& model, const Body& body) {
  if (model.dtype == kBFloat16) body(BFloat16{});
  else if (model.dtype == kFloat16) body(Float16{});
  else body(float{});
}

}  // namespace

extern "C" {

int64_t setpoint_lanes() { return kLanes; }
int64_t setpoint_int8_group() { return kGroup; }
int64_t setpoint_pairs_bfloat16() { return kPairsBFloat16; }
ThreadPool* setpoint_open_pool(int64_t threads) { return new ThreadPool(threads); }
void setpoint_close_pool(ThreadPool* pool) { delete pool; }

// Reads rows of a packed matrix, so that an embedding that is tied to the head needs no second copy.
void setpoint_embed(const Model* model, const Linear* embedding, const int64_t* ids, int64_t rows, float* out) {
  with_dtype(*model, [&](auto stored) {
    using T = decltype(stored);
    using Product = std::conditional_t<kIsPaired<T>, PairedProduct, FloatProduct<T>>;
    auto unpack_row = embedding->scales ? Int8Product::unpack_row : Product::unpack_row;
    for (int64_t row = 0; row < rows; ++row) unpack_row(*embedding, ids[row], out + row * embedding->inputs);
  });
}

void setpoint_forward(ThreadPool* pool, Model* model, const Step* step) {
  ThreadPool::Awake awake(*pool);
  with_dtype(*model, [&](auto stored) { Forward<decltype(stored)>(*pool, *model, *step).run(); });
}

// Normalises `hidden` in place on the way.
void setpoint_logits(ThreadPool* pool, const Model* model, float* hidden, int64_t rows, float* logits) {
  ThreadPool::Awake awake(*pool);
  normalise(*pool, *model, model->final_norm, hidden, rows, hidden);
  with_dtype(*model, [&](auto stored) {
    linear<decltype(stored)>(*pool, model->head, Epilogue::kStore, hidden, rows, logits);
  });
}
}
