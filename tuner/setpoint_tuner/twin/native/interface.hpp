// What Python hands the twin and gets back. `compiled.py` and `traffic.py` lay the same fields out.
#pragma once
#include <cstdint>

enum Admission : int64_t { kMaxUtilization, kNoEvict, kStatic };
enum Preemption : int64_t { kAuto, kRecompute, kSwap };

// An engine's `SchedulerConfig` and knobs.
struct Settings {
  int64_t sequences, budget, chunk, most_drafts;
  int64_t blocks, block_size, window, prefix_caching;
  Admission admission;
  Preemption preemption;
  int64_t swap_blocks;
  double swap_block_cost;
  int64_t chunked_prefill, is_vllm, schedules_ahead, chunks_lone_prompts, state_blocks, cuts_at, widest_step;
  double windowed_share;
  int64_t stages, ranks, in_lockstep;
};

// A `CostModel`, or any other clock by a call back into Python.
struct Costs {
  double (*other_clock)(double, double, double, double, double);
  double step, token, prefill_step, decode, sample, prefill_position, decode_position;
  double experts, expert_share, noise, request;
  int64_t tile, bend_count;
  const double* bends;  // pairs of a start and a cost
  // The chance that a decode drafts each position ahead, and that it holds.
  const double *drafted, *accepted;
  double draft_cost_share;
};

struct Row {
  double pause;  // until the next arrival
  int64_t prompt, output, cached;
  int64_t first_span, span_count;  // its prefix, in `Run::spans`
  int64_t copy;                    // of a request that a resample repeats, with new text
  int64_t is_scored;
  int64_t most_open;  // if not 0, in place of `Run::most_open`
  int64_t engine;     // that really served it, which only a resample reads
};

struct Span {
  int64_t name;  // negative for a system prompt, which is the same text on every lap
  int64_t end;   // in tokens, which may be past the prompt's
};

struct Run {
  const Row* rows;
  const Span* spans;
  int64_t row_count, engines;
  int64_t most_open;  // an arrival waits for room, and is timed from then
  double stretch;     // of the pauses
  int64_t is_once;    // from an empty engine to an empty one, in place of one lap of a loop
  int64_t filling_steps, gives_up;
  double allowance, limits[3];
};

enum Target { kLatency, kFirstToken, kGap };
constexpr int kBins = 5200;
constexpr double kShortestSeconds = 1e-4, kBinWidth = 0.004;  // in the logarithm

struct Result {
  double* histograms;  // of `kBins` for each target, or null
  double samples[3], misses[3], total_seconds[3];
  double seconds;
  int64_t sent, backlog, was_cut_short, preemptions, work, prompt_tokens, cached_tokens;
};
