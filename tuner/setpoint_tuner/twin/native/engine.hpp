// One engine on a virtual clock, and the tally of what its clients see.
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

class Engine {
 public:
  Scheduler scheduler;
  int64_t open = 0;

  Engine(const Settings& settings, const Costs& costs, const Span* spans, Tally& tally)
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

  // The last step may end after it.
  void run_until(double moment) {
    while (open && scheduler.now < moment) advance(moment);
    scheduler.now = std::max(scheduler.now, moment);
  }

  // One step, or as many equal ones as start before the horizon.
  void advance(double horizon) {
    Plan plan = scheduler.schedule();
    double decodes = scheduler.decodes, drafted = 0, accepted = 0, drafting = 0;
    if (settings_.most_drafts) expect_drafts(plan, drafted, accepted, drafting);
    scheduler.pace = 1 + accepted;
    double rows = decodes * (1 + drafted);
    double prefill = plan.prefill_tokens + std::floor(plan.swapped_in * settings_.swap_block_cost);
    auto seconds_of_step = [&](double index) {
      double prefill_context = plan.prefill_context;
      for (const Request* request : scheduler.prefills) prefill_context += index * request->grant * request->grant;
      double decode_context = scheduler.decode_context + index * decodes * scheduler.pace;
      return drafting + step_seconds(costs_, prefill, rows, rows + plan.samples, prefill_context, decode_context);
    };

    double seconds = seconds_of_step(0), left = horizon - scheduler.now;
    double steps = seconds < left ? std::min(scheduler.repeats(plan), std::ceil(left / seconds)) : 1;
    if (steps > 1) seconds = seconds_of_step((steps - 1) / 2);  // contexts grow evenly
    scheduler.now += steps * seconds;

    tally_.add_step(plan, 1 + kStepsPerAdmission * plan.admitted + scheduler.looked_at() / kRequestsPerStep);
    tally_.add(kGap, seconds, steps * scheduler.scored_decodes);
    tally_.add(kGap, kAtOnce, steps * scheduler.scored_decodes * accepted);
    auto on_start = [&](Request& request) {
      if (!request.last_token) unanswered_tokens_ -= request.row->prompt;
      double since = request.last_token ? request.last_token : request.arrival;
      tally_.add(request.last_token ? kGap : kFirstToken, scheduler.now - since, request.row->is_scored);
      request.last_token = scheduler.now;
    };
    auto on_end = [&](const Request& request) {
      tally_.add(kLatency, scheduler.now - request.arrival, request.row->is_scored);
      tally_.add_hit(request);
      --open;
    };
    scheduler.complete(static_cast<int64_t>(steps), on_start, on_end);
  }

 private:
  static constexpr int64_t kSequenceCost = 128, kHitWorth = 4;
  static constexpr int64_t kRequestsPerStep = 8, kStepsPerAdmission = 5;  // in the work of simulating them
  static constexpr double kAtOnce = 0.001;  // between two tokens of one step

  // For each decode. Drafting is priced as a share of the served model's doing it.
  void expect_drafts(const Plan& plan, double& drafted, double& accepted, double& seconds) const {
    int64_t decodes = scheduler.decodes, room = settings_.budget - decodes - plan.prefill_tokens;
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
};
