// Sends traffic to a few simulated engines. `replay.py` says what is measured.
#include "engine.hpp"

namespace {

constexpr int64_t kTurnovers = 4;  // of the batch before a lap, since one that still grows looks like a backlog

class Replay {
 public:
  Replay(const Settings& settings, const Costs& costs, const Run& run, Result& result)
      : settings_(settings), costs_(costs), run_(run), result_(result), tally_(run, costs.noise, result) {
    int64_t engines = run.engines * (settings.in_lockstep ? 1 : settings.ranks);
    engines_.reserve(engines);
    while (engines--) {
      for (Rank& rank : engines_.emplace_back(settings, costs, run.spans, tally_).ranks) ranks_.push_back(&rank);
    }
    for (int64_t index = 0; index < run.row_count; ++index) gaps_ += run.rows[index].output - 1;
    tally_.clear();
  }

  void once() {
    while (sent_ < run_.row_count) {
      wait_for_arrival();
      send();
    }
    for (Engine& engine : engines_) {
      while (engine.is_busy()) engine.advance(INFINITY);
      result_.seconds = std::max(result_.seconds, engine.now);
    }
  }

  void lap() {
    for (wait_for_arrival(); !has_filled() && !is_lost(); wait_for_arrival()) send();
    if (!is_lost()) {
      tally_.clear();
      lap_start_ = {sent_, now_, open()};
      for (; sent_ < lap_start_.sent + run_.row_count && !is_lost(); wait_for_arrival()) send();
    }
    result_.sent = sent_ - lap_start_.sent;
    result_.seconds = now_ - lap_start_.time;
    result_.backlog = std::max<int64_t>(0, open() - lap_start_.open);
    result_.was_cut_short = is_lost();
  }

 private:
  const Row& next_row() const { return run_.rows[sent_ % run_.row_count]; }

  int64_t open() const {
    int64_t count = 0;
    for (const Rank* rank : ranks_) count += rank->open;
    return count;
  }

  int64_t running() const {
    int64_t count = 0;
    for (const Rank* rank : ranks_) count += rank->scheduler.running.size();
    return count;
  }

  bool has_filled() const {
    int64_t turnover = run_.stretch ? kTurnovers * running() : 2 * run_.most_open;
    int64_t steps = ranks_[0]->scheduler.lane().tokens_done;
    return steps >= run_.filling_steps && sent_ >= run_.row_count / 10 + turnover;
  }

  // It is swamped, or has missed more than a whole lap may.
  bool is_lost() const {
    if (run_.stretch && open() - running() > run_.row_count) return true;
    for (Target target : {kLatency, kFirstToken, kGap}) {
      double samples = std::max<double>(result_.samples[target], target == kGap ? gaps_ : run_.row_count);
      if (run_.gives_up && result_.misses[target] > kGiveUpMargin * run_.allowance * samples + 1) return true;
    }
    return false;
  }

  void wait_for_arrival() {
    now_ = std::max(now_, due_);
    for (Engine& engine : engines_) engine.run_until(now_);
    int64_t most_open = next_row().most_open ? next_row().most_open : run_.most_open;
    auto is_sooner = [](const Engine& one, const Engine& other) {
      return one.is_busy() && (!other.is_busy() || one.now < other.now);
    };
    while (open() >= most_open) {
      Engine& next = *std::min_element(engines_.begin(), engines_.end(), is_sooner);
      next.advance(INFINITY);
      now_ = std::max(now_, next.now);
    }
    for (Engine& engine : engines_) engine.run_until(now_);
  }

  void send() {
    const Row& row = next_row();
    int64_t cached = std::min(row.cached, row.prompt - 1);
    requests_.push_back({&row, sent_, sent_ / run_.row_count, now_ - costs_.request, row.prompt, cached});
    (ranks_.size() > 1 ? route(requests_.back()) : *ranks_[0]).add(requests_.back());
    due_ = now_ + row.pause * run_.stretch;
    ++sent_;
  }

  // As the gateway does: to the engine that has its prefix, unless that is much busier than another.
  // Among its own ranks, vLLM goes only by how busy they are.
  Rank& route(const Request& request) {
    auto is_less_busy = [](const Rank* one, const Rank* other) { return one->open < other->open; };
    Rank* chosen = *std::min_element(ranks_.begin(), ranks_.end(), is_less_busy);
    if (settings_.ranks > 1) return *chosen;
    int64_t fewest = chosen->open, least_cost = INT64_MAX;
    for (Rank* rank : ranks_) {
      if (rank->open > kMostImbalance * fewest + kFreeImbalance) continue;
      if (int64_t cost = rank->cost_of(request); cost < least_cost) least_cost = cost, chosen = rank;
    }
    return *chosen;
  }

  static constexpr double kMostImbalance = 1.5, kFreeImbalance = 4;
  static constexpr double kGiveUpMargin = 1.1;  // a lap may see a few more samples than it sends
  const Settings& settings_;
  const Costs& costs_;
  const Run& run_;
  Result& result_;
  Tally tally_;
  std::vector<Engine> engines_;
  std::vector<Rank*> ranks_;
  std::deque<Request> requests_;
  int64_t sent_ = 0, gaps_ = 0;
  double now_ = 0, due_ = 0;
  struct {
    int64_t sent;
    double time;
    int64_t open;
  } lap_start_{};
};

}  // namespace

extern "C" void replay(const Settings* settings, const Costs* costs, const Run* run, Result* result) {
  Replay replay(*settings, *costs, *run, *result);
  run->is_once ? replay.once() : replay.lap();
}
