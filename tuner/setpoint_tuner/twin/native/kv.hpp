// The KV cache of `setpoint_engine.core.kv`, counted in runs of blocks and not block by block.
#pragma once
#include <algorithm>
#include <deque>
#include <map>
#include <vector>

#include "interface.hpp"

// Blocks that are cached together: one span of a shared prefix, or the rest of one request.
struct Extent {
  int64_t blocks = 0, holders = 0, releases = 0;
};

struct Request {
  const Row* row;
  int64_t order, lap;
  double arrival;
  int64_t tokens, computed;  // of a decode, as of step `since`
  bool is_decoding = false;
  int64_t since = 0, due = 0, grant = 0, lane = 0;
  int64_t cached = -1;    // its prefix hit, once it has been admitted
  double last_token = 0;  // while it isn't decoding

  // Of its table of `blocks`, the first are shared or behind the window, and the rest its own.
  int64_t blocks = 0, shared = 0, behind = 0, own = 0, swapped = 0;
  std::vector<Extent*> spans{};
  Extent left{};  // what its last preemption left in the cache, which follows `left_after` blocks
  int64_t left_after = 0;

  int64_t gap() const { return tokens - computed; }
  int64_t most_tokens() const { return row->prompt + row->output; }
};

class KvCache {
 public:
  KvCache(const Settings& settings, const Span* spans) : settings_(settings), spans_(spans) {}

  int64_t spare() const { return settings_.blocks - used_; }
  int64_t blocks_for(int64_t tokens) const { return (tokens - 1 + settings_.block_size) / settings_.block_size; }

  int64_t blocks_to_fit(const Request& request) const {
    return blocks_for(settings_.admission == kMaxUtilization ? request.tokens : request.most_tokens() - 1);
  }

  // vLLM counts no more of a windowed layer than one step can need.
  int64_t blocks_to_admit(const Request& request) const {
    int64_t blocks = blocks_to_fit(request), widest = blocks_for(settings_.window + settings_.widest_step);
    int64_t spared = settings_.is_vllm && settings_.window ? std::max<int64_t>(0, blocks - widest) : 0;
    return blocks - released(spared) + settings_.state_blocks;
  }

  // The tokens of its prompt that a router would find here.
  int64_t match(const Request& request) const {
    int64_t spans = 0;
    for (; spans < span_count(request); ++spans) {
      auto found = extents_.find(key_of(request, spans));
      if (found == extents_.end() || !is_hit(request, spans, found->second)) break;
    }
    return span_end(request, spans) * settings_.block_size;
  }

  // Adds the blocks that it copies back from the swap pool to `swapped_in`.
  bool try_admit(Request& request, int64_t& swapped_in) {
    int64_t spans = 0, revived = 0;
    for (; !request.behind && spans < span_count(request); ++spans) {
      const Extent& span = span_of(request, spans);
      if (!is_hit(request, spans, span)) break;
      if (!span.holders) revived += span.blocks;
    }
    int64_t hits = span_end(request, spans);
    // An empty pool takes any request: each one fitted when it was accepted.
    if (used_ && blocks_to_admit(request) - hits - request.behind + revived > spare()) return false;

    while (spans--) share_next_span(request);
    if (hits == request.left_after) hits += request.left.blocks;
    evict(request.left, request.left.blocks);
    hits = std::min(hits, (request.tokens - 1) / settings_.block_size);
    swapped_in += std::max<int64_t>(0, request.swapped - hits);
    swap_used_ -= request.swapped;
    request.swapped = 0;
    request.computed = std::max(request.computed, hits * settings_.block_size);
    if (request.cached < 0) request.cached = request.computed;
    // vLLM admits a prompt that would fit, but takes its blocks a chunk at a time.
    request.blocks = settings_.is_vllm ? blocks_for(request.computed) : blocks_to_fit(request);
    publish(request);
    return true;
  }

  bool try_hold(Request& request, int64_t tokens) {
    if (tokens <= request.blocks * settings_.block_size) return true;
    bool is_alone = used_ <= std::max(request.blocks, request.own);
    if (blocks_for(tokens) - request.blocks > spare() && !is_alone) return false;
    request.blocks = blocks_for(tokens);
    recount(request);
    return true;
  }

  // Offers the spans that it has computed to later requests, and gives back what is behind its window.
  void publish(Request& request) {
    if (settings_.window) {
      request.blocks = std::max(request.blocks, blocks_for(request.computed));
      int64_t filled = request.computed / settings_.block_size * settings_.block_size;
      int64_t behind = std::min((filled + 1 - settings_.window) / settings_.block_size, request.blocks - 1);
      request.behind = std::max(request.behind, behind);
    }
    share_computed_spans(request);
    recount(request);
  }

  void preempt(Request& request) {
    int64_t behind = request.behind, written = blocks_for(request.computed) - behind, lost = request.computed;
    for (const Extent* span : request.spans) lost -= (span->holders > 1) * span->blocks * settings_.block_size;
    bool is_cheaper = settings_.preemption == kAuto && written * settings_.swap_block_cost < lost;
    free(request);
    if (written > 0 && swap_used_ + written <= settings_.swap_blocks &&
        (is_cheaper || settings_.preemption == kSwap)) {
      request.behind = behind;
      swap_used_ += request.swapped = written;
    } else {
      request.computed = 0;
    }
  }

  void free(Request& request) {
    share_computed_spans(request);  // those in its answer
    used_ -= request.own;
    if (settings_.prefix_caching && !request.behind) {
      request.left.blocks = std::max<int64_t>(0, request.computed / settings_.block_size - request.shared);
      request.left_after = request.shared;
      make_evictable(request.left);
    }
    // Tail first, so that eviction takes the end of a prefix before its start.
    for (; !request.spans.empty(); request.spans.pop_back()) {
      if (Extent& span = *request.spans.back(); !--span.holders) {
        used_ -= span.blocks;
        make_evictable(span);
      }
    }
    request.blocks = request.shared = request.behind = request.own = 0;
    recount(request);
  }

 private:
  int64_t released(int64_t behind) const { return static_cast<int64_t>(behind * settings_.windowed_share); }

  int64_t span_count(const Request& request) const { return settings_.prefix_caching * request.row->span_count; }

  // In blocks, of so many spans.
  int64_t span_end(const Request& request, int64_t spans) const {
    return spans ? spans_[request.row->first_span + spans - 1].end / settings_.block_size : 0;
  }

  bool is_hit(const Request& request, int64_t index, const Extent& cached) const {
    int64_t end = span_end(request, index + 1);
    return end * settings_.block_size <= request.tokens && cached.blocks >= end - span_end(request, index);
  }

  std::pair<int64_t, int64_t> key_of(const Request& request, int64_t index) const {
    int64_t name = spans_[request.row->first_span + index].name;
    return {name, name < 0 ? 0 : request.lap << 20 | request.row->copy};
  }

  Extent& span_of(const Request& request, int64_t index) { return extents_[key_of(request, index)]; }

  void share_computed_spans(Request& request) {
    for (int64_t next = request.spans.size(); next < span_count(request); ++next) {
      if (span_end(request, next + 1) * settings_.block_size > request.computed) break;
      share_next_span(request);
    }
  }

  void share_next_span(Request& request) {
    int64_t index = request.spans.size();
    Extent& span = span_of(request, index);
    if (!span.holders++) {
      evictable_ -= span.blocks;
      used_ += span.blocks;
    }
    int64_t end = span_end(request, index + 1), more = std::max<int64_t>(0, end - request.shared - span.blocks);
    span.blocks += more;
    used_ += more;
    request.shared = end;
    request.spans.push_back(&span);
  }

  void recount(Request& request) {
    int64_t own = std::max<int64_t>(0, request.blocks - std::max(request.shared, released(request.behind)));
    if (request.blocks) own += settings_.state_blocks;
    used_ += own - request.own;
    request.own = own;
    while (evictable_ > std::max<int64_t>(0, spare())) {
      auto [oldest, releases] = by_age_.front();
      bool is_stale = oldest->holders || oldest->releases != releases;
      if (!is_stale) evict(*oldest, std::min(oldest->blocks, evictable_ - spare()));
      if (is_stale || !oldest->blocks) by_age_.pop_front();
    }
  }

  void make_evictable(Extent& extent) {
    evictable_ += extent.blocks;
    by_age_.emplace_back(&extent, ++extent.releases);
  }

  void evict(Extent& extent, int64_t blocks) {
    evictable_ -= blocks;
    extent.blocks -= blocks;
  }

  const Settings& settings_;
  const Span* spans_;
  int64_t used_ = 0, evictable_ = 0, swap_used_ = 0;
  std::map<std::pair<int64_t, int64_t>, Extent> extents_;
  std::deque<std::pair<Extent*, int64_t>> by_age_;  // each with its count of releases at the time
};
