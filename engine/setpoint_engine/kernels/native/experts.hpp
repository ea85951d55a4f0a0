// Routed experts. A step's tokens are grouped by expert, so that only those in use are read, and each once.
#pragma once
#include "linear.hpp"

struct Experts {
  Matrix router;
  const Matrix *gate_up, *down;  // [expert]
  int64_t per_token, normalizes;
};

class Mixer {
 public:
  Mixer(ThreadPool& pool, Multiplier& multiplier) : pool_(pool), multiplier_(multiplier) {}

  void run(const Experts& experts, Epilogue gate, const float* x, int64_t tokens, float* out) {
    int64_t count = experts.router.outputs, size = experts.router.inputs, inner = experts.down->inputs;
    int64_t each = experts.per_token;
    float* logits = logits_.hold<float>(tokens * count);
    multiplier_.run(experts.router, x, tokens, {logits, count});
    choices_.resize(tokens * each);
    for_each_row(pool_, tokens, [&](int64_t token) { choose(experts, logits + token * count, &choices_[token * each]); });
    group(count, each);

    float *gated = gated_.hold<float>(choices_.size() * inner), *results = results_.hold<float>(choices_.size() * size);
    multiply(experts.gate_up, [&](int64_t row) { return x + token_of_[row] * size; }, {gated, inner, gate});
    multiply(experts.down, [&](int64_t row) { return gated + row * inner; }, {results, size});

    // In the order of a token's own choices, so that its result doesn't depend on the batch.
    for_each_row(pool_, tokens, [&](int64_t token) {
      for (int64_t at = 0; at < size; at += kLanes) {
        Vec sum{};
        for (int64_t index = token * each; index < (token + 1) * each; ++index) {
          const Choice& choice = choices_[index];
          sum = multiply_add(splat(choice.share), load(results + choice.row * size + at, size - at), sum);
        }
        store(out + token * size + at, sum, size - at);
      }
    });
  }

 private:
  struct Choice {
    int64_t expert, row;
    float share;
  };

  // The likeliest experts by a softmax. Logits that aren't finite still give real experts, with shares of NaN.
  static void choose(const Experts& experts, float* logits, Choice* choices) {
    float *end = logits + experts.router.outputs, peak = *std::max_element(logits, end), all = 0, chosen = 0;
    for (float* at = logits; at < end; at += kLanes) store(at, exponential(load(at, end - at) - peak), end - at);
    for (float* at = logits; at < end; ++at) all += *at;
    for (Choice* choice = choices; choice < choices + experts.per_token; ++choice) {
      float* best = std::max_element(logits, end);
      *choice = {best - logits, 0, *best};
      chosen += *best;
      *best = -1;
    }
    float total = experts.normalizes && std::isfinite(all) ? chosen : all;
    for (Choice* choice = choices; choice < choices + experts.per_token; ++choice) choice->share /= total;
  }

  // A counting sort, which gives each choice a row among its expert's.
  void group(int64_t experts, int64_t per_token) {
    ends_.assign(experts + 1, 0);
    for (const Choice& choice : choices_) ++ends_[choice.expert + 1];
    for (int64_t expert = 0; expert < experts; ++expert) ends_[expert + 1] += ends_[expert];
    token_of_.resize(choices_.size());
    for (size_t index = 0; index < choices_.size(); ++index) {
      choices_[index].row = ends_[choices_[index].expert]++;
      token_of_[choices_[index].row] = index / per_token;
    }
    ends_.pop_back();
  }

  template <class Source> void multiply(const Matrix* weights, const Source& source, const Output& output) {
    jobs_.clear();
    int64_t first = 0;
    for (int64_t end : ends_) {
      if (end > first) jobs_.push_back({weights, first, end - first});
      first = end, ++weights;
    }
    multiplier_.run(jobs_.data(), jobs_.size(), source, output);
  }

  ThreadPool& pool_;
  Multiplier& multiplier_;
  Buffer logits_, gated_, results_;
  std::vector<Choice> choices_;           // [token, choice]
  std::vector<int64_t> ends_, token_of_;  // of each expert's rows, and of each row
  std::vector<Job> jobs_;
};
