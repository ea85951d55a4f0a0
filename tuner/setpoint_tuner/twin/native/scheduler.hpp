// The rules of `setpoint_engine.core.scheduler`, and vLLM's where they differ. Tests hold it to both.
//
// A decode needs no decision until it ends or memory runs short. So steps count it without looking at it,
// and it is brought up to date only then.
#pragma once
#include <cmath>
#include <queue>

#include "kv.hpp"

struct Plan {
  int64_t prefill_tokens = 0, prefill_context = 0, samples = 0;
  int64_t admitted = 0, preemptions = 0, swapped_in = 0;
};

// Requests that decode in the same steps. A pipeline has a lane for each stage, and they take turns.
struct Lane {
  using Due = std::pair<int64_t, Request*>;
  struct IsLater {
    bool operator()(const Due& one, const Due& other) const {
      return one.first != other.first ? one.first > other.first : one.second->order > other.second->order;
    }
  };

  int64_t decodes = 0, scored_decodes = 0, context = 0;
  int64_t tokens_done = 0;  // by a decode that had run from the start
  double part_done = 0, last_end = 0;
  std::priority_queue<Due, std::vector<Due>, IsLater> due;
};

class Scheduler {
 public:
  double pace = 1;                          // a decode's tokens in a step, which accepted drafts raise
  std::vector<Request*> running, prefills;  // oldest first

  Scheduler(const Settings& settings, const Span* spans)
      : settings_(settings), kv_(settings, spans), lanes_(settings.stages) {}

  // That of the next step.
  const Lane& lane() const { return lanes_[turn_]; }
  const KvCache& kv() const { return kv_; }

  // One that plans a step while the last runs hears of an arrival, and vLLM of an ending, a step later.
  void add(Request& request) { unheard_arrivals_.push_back(&request); }

  Plan schedule() {
    if (running.empty() || !settings_.schedules_ahead || is_pipelined()) hear_news();
    Plan plan;
    is_exact_ = false;
    vllm_budget_ = std::max<int64_t>(settings_.budget, settings_.cuts_at ? settings_.cuts_at + running.size() : 0);
    for (Request* request : prefills) request->grant = 0;
    make_room_to_grow(plan);
    if (settings_.admission == kStatic && running.empty()) {
      while (admit(plan)) {
      }
    }
    settings_.is_vllm ? grant_as_vllm(plan) : grant(plan);
    for (const Request* request : prefills) {
      plan.prefill_tokens += request->grant;
      plan.prefill_context += request->grant * (2 * request->computed + request->grant + 1) / 2;
      plan.samples += request->grant == request->gap();
    }
    has_news_ = is_pipelined() || hear_news();
    return plan;
  }

  // The requests that the last plan had to look at, one by one.
  int64_t looked_at() const { return (is_exact_ ? running : prefills).size(); }

  // For how many steps in a row the plan would stay as it is, if nothing arrived.
  double repeats(const Plan& plan) const {
    if (plan.admitted || plan.preemptions || plan.samples || has_news_) return 1;
    const Lane& lane = lanes_[turn_];
    double steps = INFINITY;
    if (!lane.due.empty()) steps = std::ceil((lane.due.top().first - lane.tokens_done - lane.part_done) / pace);
    for (const Request* request : prefills) {
      // A grant changes when the gap falls to the budget, and again for the last chunk.
      int64_t over = settings_.is_vllm ? 0 : request->gap() - settings_.budget, size = request->grant;
      if (size) steps = std::min<double>(steps, ((over > 0 ? over + size : request->gap()) - 1) / size);
    }
    double growth = lane.decodes * pace + settings_.is_vllm * plan.prefill_tokens;
    if (growth) steps = std::min(steps, std::floor(surely_spare() * settings_.block_size / growth));
    return std::max(1.0, steps);
  }

  // Completes the plan so many times over, and tells of each stream that starts, resumes or ends.
  template <class OnStart, class OnEnd>
  void complete(int64_t steps, double end, OnStart on_start, OnEnd on_end) {
    Lane& lane = lanes_[turn_];
    auto tokens = static_cast<int64_t>(lane.part_done += steps * pace);
    lane.part_done -= tokens;
    lane.tokens_done += tokens;
    lane.context += tokens * lane.decodes;
    lane.last_end = end;
    uncounted_tokens_ += tokens * lane.decodes;
    size_t kept = 0;
    for (Request* request : prefills) {
      if (request->grant) {
        request->computed += steps * request->grant;
        kv_.try_hold(*request, request->computed);
        kv_.publish(*request);
        request->tokens += !request->gap();
      }
      if (request->grant && request->gap() == 1 && request->tokens > request->row->prompt) {
        on_start(*request);
        start_decoding(*request);
      } else {
        prefills[kept++] = request;
      }
    }
    prefills.resize(kept);

    while (!lane.due.empty() && lane.due.top().first <= lane.tokens_done) {
      auto [due, request] = lane.due.top();
      lane.due.pop();
      if (!request->is_decoding || request->due != due || request->lane != turn_) continue;  // it was preempted
      stop(*request);
      settings_.is_vllm ? unheard_endings_.push_back({steps_, request}) : kv_.free(*request);
      on_end(*request);
    }
    if (is_pipelined()) turn_ = ++steps_ % settings_.stages;
  }

 private:
  bool is_pipelined() const { return settings_.stages > 1; }

  bool hear_news() {
    bool had_news = !unheard_arrivals_.empty() || !unheard_endings_.empty();
    if (!had_news) return false;
    int64_t in_flight = is_pipelined() * (settings_.stages + settings_.schedules_ahead);
    auto heard = unheard_endings_.begin();
    while (heard != unheard_endings_.end() && heard->first <= steps_ - in_flight) ++heard;
    for (auto each = heard; each != unheard_endings_.begin();) kv_.free(*(--each)->second);
    unheard_endings_.erase(unheard_endings_.begin(), heard);
    for (Request* request : unheard_arrivals_) waiting_.push_back(request);
    unheard_arrivals_.clear();
    return true;
  }

  // In blocks, however the tokens that decodes have gained since they were last looked at fall into them.
  int64_t surely_spare() const {
    return kv_.spare() - uncounted_tokens_ / settings_.block_size - 2 * static_cast<int64_t>(running.size());
  }

  void make_room_to_grow(Plan& plan) {
    is_exact_ = surely_spare() * settings_.block_size < settings_.is_vllm * vllm_budget_;
    if (!is_exact_ && !settings_.is_vllm) return;  // a prompt got all its blocks at admission
    const std::vector<Request*>& growing = is_exact_ ? running : prefills;
    if (is_exact_) {
      for (Request* request : running) catch_up(*request);
    }
    int64_t room = vllm_budget_ - lane().decodes;
    for (size_t index = 0; index < growing.size();) {
      Request& request = *growing[index];
      int64_t grant = settings_.is_vllm && !request.is_decoding ? vllm_grant(request, room) : 0;
      if (kv_.try_hold(request, request.computed + request.is_decoding + grant)) {
        room -= request.grant = grant;
        ++index;
      } else {
        preempt(*running.back());
        ++plan.preemptions;
      }
    }
  }

  void grant(Plan& plan) {
    int64_t room = settings_.budget - lane().decodes;
    bool admits = settings_.admission != kStatic && !plan.preemptions;
    for (size_t index = 0; room && (index < prefills.size() || (admits && admit(plan))); ++index) {
      Request& request = *prefills[index];
      if (!settings_.chunked_prefill && request.gap() > room) break;
      // A long prompt leaves half the room to those behind it, and gets back what they don't use.
      bool shares = request.gap() > settings_.budget && 8 * room > settings_.budget;
      room -= request.grant = std::min(next_chunk(request), shares ? room - room / 2 : room);
    }
    for (Request* request : prefills) {
      int64_t extra = request->grant ? std::min(room, next_chunk(*request) - request->grant) : 0;
      request->grant += extra;
      room -= extra;
    }
  }

  void grant_as_vllm(Plan& plan) {
    int64_t room = vllm_budget_ - lane().decodes;
    for (const Request* request : prefills) room -= request->grant;
    while (!plan.preemptions && !waiting_.empty() && vllm_grant(*waiting_.front(), room) && admit(plan)) {
      Request& request = *prefills.back();
      room -= request.grant = vllm_grant(request, room);
      kv_.try_hold(request, request.computed + request.grant);
    }
  }

  int64_t next_chunk(const Request& request) const {
    return settings_.chunked_prefill ? std::min(request.gap(), settings_.chunk) : request.gap();
  }

  int64_t vllm_grant(const Request& request, int64_t room) const {
    if (!settings_.chunked_prefill) return request.gap() <= room ? request.gap() : 0;
    bool is_whole = seats_taken() + waiting_.size() == 1 && !settings_.chunks_lone_prompts;
    int64_t end = request.computed + std::min(is_whole ? request.gap() : next_chunk(request), room);
    if (int64_t block = settings_.cuts_at) {  // Mamba's state is kept at whole blocks, and always at the last
      int64_t last = (request.tokens - 1) / block * block;
      if (end < request.tokens || request.computed < last) end = std::min(end / block * block, last);
    }
    return std::max<int64_t>(0, end - request.computed);
  }

  int64_t seats_taken() const { return running.size() + unheard_endings_.size(); }

  bool admit(Plan& plan) {
    if (waiting_.empty() || seats_taken() >= settings_.sequences) return false;
    Request& request = *waiting_.front();
    if (!is_exact_ && kv_.blocks_to_admit(request) > surely_spare()) {
      for (Request* each : running) {
        catch_up(*each);
        if (each->is_decoding) kv_.try_hold(*each, each->tokens);
      }
      is_exact_ = true;
    }
    if (!kv_.try_admit(request, plan.swapped_in)) return false;
    // The newest is preempted first and waits first, so both lists stay in order of arrival.
    waiting_.pop_front();
    running.push_back(&request);
    prefills.push_back(&request);
    ++plan.admitted;
    return true;
  }

  void preempt(Request& request) {
    if (request.is_decoding) request.last_token = lanes_[request.lane].last_end;
    stop(request);
    kv_.preempt(request);
    waiting_.push_front(&request);
  }

  void start_decoding(Request& request) {
    request.is_decoding = true;
    request.lane = turn_;
    request.since = lane().tokens_done;
    request.due = request.since + request.most_tokens() - request.tokens;
    lanes_[turn_].due.emplace(request.due, &request);
    count_decode(request, 1);
  }

  void catch_up(Request& request) {
    if (!request.is_decoding) return;
    int64_t tokens = lanes_[request.lane].tokens_done - request.since;
    request.since += tokens;
    request.tokens += tokens;
    request.computed += tokens;
    uncounted_tokens_ -= tokens;
    if (settings_.window) kv_.publish(request);
  }

  void stop(Request& request) {
    catch_up(request);
    if (request.is_decoding) count_decode(request, -1);
    if (!request.is_decoding) prefills.pop_back();  // only the newest is ever stopped in its prefill
    auto is_older = [](const Request* one, const Request* other) { return one->order < other->order; };
    running.erase(std::lower_bound(running.begin(), running.end(), &request, is_older));
    request.is_decoding = false;
    request.grant = 0;
  }

  void count_decode(const Request& request, int sign) {
    Lane& lane = lanes_[request.lane];
    lane.decodes += sign;
    lane.scored_decodes += sign * request.row->is_scored;
    lane.context += sign * request.tokens;
  }

  const Settings& settings_;
  KvCache kv_;
  std::vector<Lane> lanes_;
  std::deque<Request*> waiting_;
  std::vector<Request*> unheard_arrivals_;
  std::vector<std::pair<int64_t, Request*>> unheard_endings_;  // each with its step
  int64_t steps_ = 0, turn_ = 0;                               // only a pipeline counts them
  int64_t uncounted_tokens_ = 0, vllm_budget_ = 0;
  bool has_news_ = false, is_exact_ = false;
};
