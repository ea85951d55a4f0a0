// An engine's ranks on a virtual clock, and the tally of what its clients see.
#pragma once
#include "scheduler.hpp"

inline double step_seconds(const Costs& costs, double prefill_tokens, double decodes, double sampled,
                           double prefill_context, double decode_context) {
  if (costs.other_clock) return costs.other_clock(prefill_tokens, decodes, sampled, prefill_context, decode_context);
  double tokens = prefill_tokens + decodes;
  if (prefill_tokens && costs.tile > 1) tokens = std::ceil(tokens / costs.tile) * costs.tile;
  double total = costs.step + costs.token * tokens + costs.decode * decodes + costs.sample * sampled;
  for (int64_t bend = 0; bend < costs.bend_count; ++bend) {
    total += costs.bends[2 * bend + 1] * std::max(0.0, tokens - costs.bends[2 * bend]);
  }
  if (costs.experts) total += costs.experts * (1 - std::pow(1 - costs.expert_share, tokens));
  if (prefill_tokens) total += costs.prefill_step + costs.prefill_position * prefill_context;
  return total + costs.decode_position * decode_context;
}

class Tally {
 public:
  Tally(const Run& run, double noise, Result& result)
      : run_(run), noise_(std::max(noise, 1e-9)), reach_(std::exp(4 * noise_)), result_(result) {}

  void clear() {
    if (result_.histograms) std::fill_n(result_.histograms, 3 * kBins, 0);
    for (double* sums : {result_.samples, result_.misses, result_.total_seconds}) std::fill_n(sums, 3, 0);
    result_.preemptions = result_.prompt_tokens = result_.cached_tokens = 0;
  }

  void add(Target target, double seconds, double count) {
    if (!count) return;
    double limit = run_.limits[target], chance = seconds > limit;
    // Steps of one shape vary, so a gap near the limit may fall on either side.
    if (target == kGap && seconds * reach_ > limit && seconds < limit * reach_) {
      chance = std::erfc((std::log(limit / seconds) / noise_ + noise_ / 2) / M_SQRT2) / 2;
    }
    result_.samples[target] += count;
    result_.misses[target] += count * chance;
    result_.total_seconds[target] += count * seconds;
    if (result_.histograms) {
      double bin = std::round(std::log(std::max(seconds / kShortestSeconds, 1.0)) / kBinWidth);
      result_.histograms[target * kBins + static_cast<int>(std::min<double>(bin, kBins - 1))] += count;
    }
  }

  void add_hit(const Request& request) {
    result_.prompt_tokens += request.row->is_scored * request.row->prompt;
    result_.cached_tokens += request.row->is_scored * request.cached;
  }

  void add_step(const Plan& plan, int64_t work) {
    result_.preemptions += plan.preemptions;
    result_.work += work;
  }

 private:
  const Run& run_;
  double noise_, reach_;
  Result& result_;
};

// One scheduler, and what its steps cost.
class Rank {
 public:
  Scheduler scheduler;
  int64_t open = 0;

  Rank(const Settings& settings, const Costs& costs, const Span* spans, Tally& tally)
      : scheduler(settings, spans), settings_(settings), costs_(costs), tally_(tally) {}

  // What the gateway routes by, in prompt tokens.
  int64_t cost_of(const Request& arrival) const {
    int64_t work = unanswered_tokens_ + kSequenceCost * open - kHitWorth * scheduler.kv().match(arrival);
    for (const Request* request : scheduler.prefills) work -= request->last_token ? 0 : request->computed;
    return work;
  }

  void add(Request& request) {
    scheduler.add(request);
    unanswered_tokens_ += request.row->prompt;
    ++open;
  }

  void plan_step() {
    plan_ = scheduler.schedule();
    drafted_ = accepted_ = drafting_ = 0;
    if (settings_.most_drafts) expect_drafts(plan_, drafted_, accepted_, drafting_);
    scheduler.pace = 1 + accepted_;
  }

  bool has_planned_work() const { return plan_.prefill_tokens || scheduler.lane().decodes; }
  double repeats() const { return scheduler.repeats(plan_); }

  // Of the plan, once it has been repeated so many times.
  double seconds_of_step(double index) const {
    const Lane& lane = scheduler.lane();
    double rows = lane.decodes * (1 + drafted_), prefill_context = plan_.prefill_context;
    double prefill = plan_.prefill_tokens + std::floor(plan_.swapped_in * settings_.swap_block_cost);
    for (const Request* request : scheduler.prefills) prefill_context += index * request->grant * request->grant;
    double decode_context = lane.context + index * lane.decodes * scheduler.pace;
    return drafting_ + step_seconds(costs_, prefill, rows, rows + plan_.samples, prefill_context, decode_context);
  }

  // Returns how many requests end with them.
  int64_t complete(double steps, double gap, double end) {
    int64_t ended = 0;
    tally_.add_step(plan_, 1 + kStepsPerAdmission * plan_.admitted + scheduler.looked_at() / kRequestsPerStep);
    tally_.add(kGap, gap, steps * scheduler.lane().scored_decodes);
    tally_.add(kGap, kAtOnce, steps * scheduler.lane().scored_decodes * accepted_);
    auto on_start = [&](Request& request) {
      if (!request.last_token) unanswered_tokens_ -= request.row->prompt;
      double since = request.last_token ? request.last_token : request.arrival;
      tally_.add(request.last_token ? kGap : kFirstToken, end - since, request.row->is_scored);
      request.last_token = end;
    };
    auto on_end = [&](const Request& request) {
      tally_.add(kLatency, end - request.arrival, request.row->is_scored);
      tally_.add_hit(request);
      ++ended;
    };
    scheduler.complete(static_cast<int64_t>(steps), end, on_start, on_end);
    return ended;
  }

 private:
  static constexpr int64_t kSequenceCost = 128, kHitWorth = 4;
  static constexpr int64_t kRequestsPerStep = 8, kStepsPerAdmission = 5;  // in the work of simulating them
  static constexpr double kAtOnce = 0.001;  // between two tokens of one step

  // For each decode. Drafting is priced as a share of the served model's doing it.
  void expect_drafts(const Plan& plan, double& drafted, double& accepted, double& seconds) const {
    int64_t decodes = scheduler.lane().decodes, room = settings_.budget - decodes - plan.prefill_tokens;
    double passes = 0;
    for (int64_t ahead = 0; decodes && ahead < std::min(settings_.most_drafts, room / decodes); ++ahead) {
      drafted += costs_.drafted[ahead];
      accepted += costs_.accepted[ahead];
      passes += 1 - std::pow(1 - costs_.drafted[ahead], decodes);
    }
    double rows = passes ? decodes * drafted / passes : 0;
    if (plan.prefill_tokens) seconds += step_seconds(costs_, plan.prefill_tokens, 0, 0, 0, 0);
    if (passes) seconds += passes * step_seconds(costs_, 0, rows, rows, 0, 0);
    seconds *= costs_.draft_cost_share;
    drafted = std::max(drafted, accepted);
  }

  const Settings& settings_;
  const Costs& costs_;
  Tally& tally_;
  int64_t unanswered_tokens_ = 0;
  Plan plan_;
  double drafted_ = 0, accepted_ = 0, drafting_ = 0;
};

// The ranks that share a clock. Most often there is one.
class Engine {
 public:
  std::vector<Rank> ranks;
  double now = 0;  // when it next plans a step

  Engine(const Settings& settings, const Costs& costs, const Span* spans, Tally& tally)
      : settings_(settings), stage_free_at_(settings.stages) {
    int64_t count = settings.in_lockstep ? settings.ranks : 1;
    ranks.reserve(count);
    while (count--) ranks.emplace_back(settings, costs, spans, tally);
  }

  bool is_busy() const {
    return std::any_of(ranks.begin(), ranks.end(), [](const Rank& rank) { return rank.open; });
  }

  // The last step may end after it.
  void run_until(double moment) {
    while (now < moment && is_busy()) advance(moment);
    now = std::max(now, moment);
  }

  // One step, or as many equal ones as start before the horizon.
  void advance(double horizon) {
    for (Rank& rank : ranks) rank.plan_step();
    if (settings_.stages > 1) return send_down_the_pipeline();
    double seconds = slowest(0), left = horizon - now, steps = seconds < left ? std::ceil(left / seconds) : 1;
    for (const Rank& rank : ranks) steps = steps > 1 ? std::min(steps, rank.repeats()) : 1;
    if (steps > 1) seconds = slowest((steps - 1) / 2);  // contexts grow evenly
    now += steps * seconds;
    for (Rank& rank : ranks) rank.open -= rank.complete(steps, seconds, now);
  }

 private:
  static constexpr double kPlanningSeconds = 2e-5;

  struct InFlight {
    double end;
    Rank* rank;
    int64_t endings;
  };

  double slowest(double index) const {
    double seconds = 0;
    for (const Rank& rank : ranks) seconds = std::max(seconds, rank.seconds_of_step(index));
    return seconds;
  }

  // vLLM plans steps, even empty ones, until its queue of them is full, and then waits for the oldest.
  void send_down_the_pipeline() {
    double last_turn = ranks[0].scheduler.lane().last_end, end = std::max(now, last_turn);
    if (std::any_of(ranks.begin(), ranks.end(), [](const Rank& rank) { return rank.has_planned_work(); })) {
      double seconds = slowest(0);
      for (double& free_at : stage_free_at_) end = free_at = std::max(end, free_at) + seconds;
    }
    end = std::max(end + kPlanningSeconds, stage_free_at_.back());
    for (Rank& rank : ranks) in_flight_.push_back({end, &rank, rank.complete(1, end - last_turn, end)});
    size_t room = (settings_.stages + settings_.schedules_ahead - 1) * ranks.size();
    for (; in_flight_.size() > room; in_flight_.pop_front()) {
      now = std::max(now, in_flight_.front().end);
      in_flight_.front().rank->open -= in_flight_.front().endings;
    }
  }

  const Settings& settings_;
  std::vector<double> stage_free_at_;
  std::deque<InFlight> in_flight_;
};
