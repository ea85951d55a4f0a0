// Runs a model's list of operations in one call, so that Python's lock is free for HTTP throughout.
// operations.py defines them, reference.py is the same in PyTorch, and library.py mirrors the structs.
#include "adapters.hpp"
#include "attending.hpp"
#include "experts.hpp"

enum Kind : int64_t { kNorm, kLinear, kAttention, kExperts, kAdd, kSumOverRanks };

struct Attention {
  const float* rotations;              // [row, cos then sin]
  const float *query_norm, *key_norm;  // null in most families
  int64_t layer, rotated_dims;
  int64_t window;  // 0 for no limit
};

struct Operation {
  Kind kind;
  Epilogue epilogue;    // of a linear, or of the experts' first
  double scale;         // of attention's scores, or of what is added to the residual
  const float* vector;  // a norm's weight, or a linear's bias
  Matrix matrix;
  Attention attention;
  Experts experts;
};

struct Model {
  const Operation* operations;
  const float* final_norm;
  Matrix head;
  int64_t num_operations, cache_format, num_layers, hidden_size, num_heads, num_kv_heads, head_dim;
  double norm_eps;
  volatile int64_t layers_run;
};

struct Step {
  float* hidden;
  void* cache;
  const int64_t *positions, *rope_rows, *sequence_of, *query_starts, *block_starts, *blocks;
  const LowRank* const* adapters;  // see Adapters; null if no sequence has one
  int64_t tokens, sequences, block_size;
  bool (*sum_over_ranks)(float* partial);  // [tokens, hidden_size]; false if it failed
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

void normalise(ThreadPool& pool, const Model& model, const float* weight, const float* x, int64_t rows, float* out) {
  int64_t size = model.hidden_size;
  for_each_row(pool, rows, [&](int64_t row) { rms_norm(x + row * size, weight, size, model.norm_eps, out + row * size); });
}

// T is the type of the cache, and of adapters.
template <class T> class Forward {
 public:
  Forward(ThreadPool& pool, Model& model, const Step& step)
      : pool_(pool), model_(model), step_(step), multiplier_(pool), mixer_(pool, multiplier_),
        adapters_(step.adapters, step.sequence_of, step.tokens), attender_(pool),
        qkv_size_((model.num_heads + 2 * model.num_kv_heads) * model.head_dim) {}

  void run() {
    float* x = step_.hidden;
    for (int64_t index = 0; index < model_.num_operations && x; ++index) {
      const Operation& operation = model_.operations[index];
      switch (operation.kind) {
        case kNorm: x = norm(operation, x); break;
        case kLinear: x = linear(operation, index, x); break;
        case kAttention: x = attention(operation, x); break;
        case kExperts: x = experts(operation, x); break;
        case kAdd: x = add(operation, x); break;
        case kSumOverRanks: x = step_.sum_over_ranks(x) ? x : nullptr; break;
      }
    }
  }

 private:
  // An operation reads only the result before its own, so two buffers take turns.
  float* result(int64_t width) { return results_[turn_ ^= 1].template hold<float>(step_.tokens * width); }

  float* norm(const Operation& operation, const float* x) {
    float* out = result(model_.hidden_size);
    normalise(pool_, model_, operation.vector, x, step_.tokens, out);
    return out;
  }

  float* linear(const Operation& operation, int64_t index, const float* x) {
    int64_t width = operation.matrix.outputs;
    Output output{operation.epilogue == kAddToResidual ? step_.hidden : result(width), width, operation.epilogue,
                  operation.vector, float(operation.scale)};
    output.deltas = adapters_.shrink(pool_, index, operation.matrix, x, output.is_gated());
    multiplier_.run(operation.matrix, x, step_.tokens, output);
    return output.at;
  }

  float* attention(const Operation& operation, float* qkv) {
    float* out = result(model_.num_heads * model_.head_dim);
    for_each_row(pool_, step_.tokens, [&](int64_t token) { rotate_and_cache(operation.attention, token, qkv); });
    Queries queries{qkv, out, step_.positions, step_.query_starts, step_.sequences, qkv_size_, model_.num_heads,
                    model_.num_kv_heads, model_.head_dim, step_.block_size, operation.attention.window,
                    float(operation.scale)};
    attender_.run(queries, [&](int64_t sequence, int64_t kv_head) {
      return paged_head(operation.attention.layer, sequence, kv_head);
    });
    model_.layers_run = model_.layers_run + 1;
    return out;
  }

  float* experts(const Operation& operation, const float* x) {
    float* out = result(model_.hidden_size);
    mixer_.run(operation.experts, operation.epilogue, x, step_.tokens, out);
    return out;
  }

  float* add(const Operation& operation, const float* x) {
    int64_t size = model_.hidden_size;
    for_each_row(pool_, step_.tokens, [&](int64_t token) {
      for (int64_t column = 0; column < size; column += kLanes) {
        int64_t at = token * size + column, count = size - column;
        Vec sum = multiply_add(load(x + at, count), splat(operation.scale), load(step_.hidden + at, count));
        store(step_.hidden + at, sum, count);
      }
    });
    return step_.hidden;
  }

  PagedHead<T> paged_head(int64_t layer, int64_t sequence, int64_t kv_head) const {
    int64_t head_size = 2 * step_.block_size * model_.head_dim;
    return {static_cast<T*>(step_.cache) + (layer * model_.num_kv_heads + kv_head) * head_size,
            step_.blocks + step_.block_starts[sequence], model_.num_layers * model_.num_kv_heads * head_size,
            step_.block_size, model_.head_dim};
  }

  void rotate_and_cache(const Attention& attention, int64_t token, float* qkv) const {
    int64_t size = model_.head_dim, position = step_.positions[token];
    const float* rotation = attention.rotations + step_.rope_rows[token] * attention.rotated_dims;
    float* heads = qkv + token * qkv_size_;
    for (int64_t head = 0; head < model_.num_heads + model_.num_kv_heads; ++head) {
      float* at = heads + head * size;
      if (const float* norm = head < model_.num_heads ? attention.query_norm : attention.key_norm)
        rms_norm(at, norm, size, model_.norm_eps, at);
      rotate(at, rotation, attention.rotated_dims / 2);
    }
    int64_t block = position / step_.block_size, slot = position % step_.block_size;
    for (int64_t kv_head = 0; kv_head < model_.num_kv_heads; ++kv_head) {
      PagedHead<T> paged = paged_head(attention.layer, step_.sequence_of[token], kv_head);
      const float *key = heads + (model_.num_heads + kv_head) * size, *value = key + model_.num_kv_heads * size;
      T *keys = paged.keys(block) + slot, *values = paged.values(block) + slot * size;
      narrow(key, size, values);  // on their way
      for (int64_t dim = 0; dim < size; ++dim) keys[dim * paged.block_size] = values[dim];
      narrow(value, size, values);
    }
  }

  ThreadPool& pool_;
  Model& model_;
  const Step& step_;
  Multiplier multiplier_;
  Mixer mixer_;
  Adapters<T> adapters_;
  Attender<T> attender_;
  int64_t qkv_size_, turn_ = 0;
  Buffer results_[2];
};

}  // namespace

extern "C" {

int64_t setpoint_lanes() { return kLanes; }
int64_t setpoint_pairs_bfloat16() { return kPairsBFloat16; }
ThreadPool* setpoint_open_pool(int64_t threads) { return new ThreadPool(threads); }
void setpoint_close_pool(ThreadPool* pool) { delete pool; }

int64_t setpoint_panel_bytes(const Matrix* weight) { return product_of(*weight).panel_bytes(weight->inputs); }

// Fills the matrix's panels from `rows`, which has 2 * kLanes addresses for each.
void setpoint_pack(ThreadPool* pool, const Matrix* weight, int64_t panels, const void* const* rows, int64_t format) {
  ThreadPool::Awake awake(*pool);
  int64_t tasks = std::min(panels, 4 * pool->size()), bytes = setpoint_panel_bytes(weight);
  pool->run(tasks, [&](int64_t task) {
    for (int64_t panel = panels * task / tasks; panel < panels * (task + 1) / tasks; ++panel)
      product_of(*weight).pack(*weight, {rows + panel * 2 * kLanes, format}, (char*)weight->panels + panel * bytes);
  });
}

void setpoint_multiply(ThreadPool* pool, const Matrix* weight, const float* x, int64_t rows, float* out) {
  ThreadPool::Awake awake(*pool);
  TileLease lease{weight->onednn};
  Multiplier(*pool).run(*weight, x, rows, {out, weight->outputs});
}

// Reads rows of a packed matrix, so that an embedding that is tied to the head needs no second copy.
void setpoint_embed(const Matrix* embedding, const int64_t* ids, int64_t rows, float* out) {
  for (int64_t row = 0; row < rows; ++row) product_of(*embedding).unpack_row(*embedding, ids[row], out + row * embedding->inputs);
}

void setpoint_run_operations(ThreadPool* pool, Model* model, const Step* step) {
  ThreadPool::Awake awake(*pool);
  TileLease lease{model->head.onednn};
  if (model->cache_format == kBFloat16) Forward<BFloat16>(*pool, *model, *step).run();
  else if (model->cache_format == kFloat16) Forward<Float16>(*pool, *model, *step).run();
  else Forward<float>(*pool, *model, *step).run();
}

// Normalises `hidden` in place on the way.
void setpoint_logits(ThreadPool* pool, const Model* model, float* hidden, int64_t rows, float* logits) {
  ThreadPool::Awake awake(*pool);
  TileLease lease{model->head.onednn};
  normalise(*pool, *model, model->final_norm, hidden, rows, hidden);
  Multiplier(*pool).run(model->head, hidden, rows, {logits, model->head.outputs});
}
}
