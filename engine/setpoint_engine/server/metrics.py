"""Prometheus metrics. Where vLLM has one, it keeps vLLM's name and meaning."""

import collections
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_engine.core.plan import StepPlan
from setpoint_engine.core.records import DraftRecord, Ending, RequestRecord
from setpoint_engine.core.request import Request
from setpoint_engine.core.scheduler import Scheduler
from setpoint_engine.server.generation import Generation

_WAIT_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_GAP_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2.5, 10)
_TOKEN_BUCKETS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)
_SHARE_BUCKETS = (0.1, 0.25, 0.5, 0.75, 0.9, 1)


class _Gaps(Collector):
    """A histogram that takes a step's gaps together, most of which are equal."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._counts, self._sum = [0] * (len(_GAP_BUCKETS) + 1), 0.0

    def observe(self, gaps: Sequence[float]) -> None:
        for gap, count in collections.Counter(gaps).items():
            self._counts[bisect_left(_GAP_BUCKETS, gap)] += count
            self._sum += gap * count

    def collect(self) -> Iterator[HistogramMetricFamily]:
        name, edges = "vllm:inter_token_latency_seconds", map(floatToGoString, (*_GAP_BUCKETS, math.inf))
        family = HistogramMetricFamily(name, "Between two tokens.", labels=["model_name"])
        family.add_metric(
            [self._model_name], list(zip(edges, accumulate(self._counts), strict=True)), self._sum
        )
        yield family


class Metrics:
    """Every series exists from the start, at zero."""

    def __init__(self, model_name: str, config: SchedulerConfig, *, speculates: bool = False) -> None:
        disable_created_metrics()
        self.registry = CollectorRegistry()
        self._model_name = model_name
        self._config = config
        gauge, counter, histogram = self._gauge, self._counter, self._histogram

        self._waiting = gauge("vllm:num_requests_waiting", "Requests waiting to run.")
        self._running = gauge("vllm:num_requests_running", "Requests in the running batch.")
        self._kv_usage = gauge("vllm:kv_cache_usage_perc", "Share of KV blocks that requests hold, 0 to 1.")
        self._prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens processed.")
        self._output_tokens = counter("vllm:generation_tokens", "Tokens generated.")
        self._preemptions = counter("vllm:num_preemptions", "Preemptions.")
        self._queries = counter("vllm:prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self._hits = counter("vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._first_token = histogram(
            "vllm:time_to_first_token_seconds", "From arrival to the first token.", _WAIT_BUCKETS
        )
        self.registry.register(gaps := _Gaps(model_name))
        self._gaps = gaps
        self._latency = histogram(
            "vllm:e2e_request_latency_seconds", "From arrival to the last token.", _WAIT_BUCKETS
        )
        self._queue_time = histogram(
            "vllm:request_queue_time_seconds", "From arrival to the first step.", _WAIT_BUCKETS
        )
        self._step_tokens = histogram("vllm:iteration_tokens_total", "Tokens in a step.", _TOKEN_BUCKETS)
        self._ended = self._counters(
            "vllm:request_success",
            "Requests that ended, by finished_reason.",
            "finished_reason",
            get_args(Ending),
        )
        if speculates:
            self._drafts = counter("vllm:spec_decode_num_drafts", "Drafts of one token or more.")
            self._draft_tokens = counter("vllm:spec_decode_num_draft_tokens", "Tokens drafted.")
            self._accepted_tokens = counter(
                "vllm:spec_decode_num_accepted_tokens", "Drafted tokens that held."
            )
            positions = tuple(map(str, range(int(config.capacity.ceiling(Knob.SPECULATION)))))
            self._accepted_at = self._counters(
                "vllm:spec_decode_num_accepted_tokens_per_pos",
                "The same, by position.",
                "position",
                positions,
            )

        self._refused = counter("setpoint_requests_refused", "Requests refused because the queue was full.")
        self._compiles = counter("setpoint_grammar_compiles", "Schemas and tool lists that were compiled.")
        self._kv_waste = gauge("setpoint_kv_cache_waste_ratio", "Share of held KV slots with no token.")
        self._occupancy = histogram(
            "setpoint_batch_occupancy_ratio", "Each step's share of maxNumSeqs.", _SHARE_BUCKETS
        )
        self._budget_use = histogram(
            "setpoint_budget_use_ratio", "Each step's share of the token budget.", _SHARE_BUCKETS
        )
        self._by_kind = self._counters(
            "setpoint_preemptions", "Preemptions, by kind: recompute or swap.", "kind", ("recompute", "swap")
        )
        self._knobs = Gauge(
            "setpoint_knob", "The value in force, by knob.", ["model_name", "knob"], registry=self.registry
        )
        self._cache_info = Gauge(
            "vllm:cache_config_info",
            "The KV cache's settings, as labels.",
            ["model_name", "block_size", "num_gpu_blocks", "gpu_memory_utilization", "enable_prefix_caching"],
            registry=self.registry,
        )
        self._shown_knobs: Knobs | None = None
        self._version, self._rendered_state, self._text = object(), object(), b""

    def render(self, knobs: Knobs, waiting: int) -> bytes:
        """Routers scrape more often than a full step ends, so the text is kept until something changes."""
        if knobs != self._shown_knobs:
            self._show(knobs)
        if (state := (self._version, knobs, waiting)) != self._rendered_state:
            self._waiting.set(waiting)
            self._rendered_state, self._text = state, generate_latest(self.registry)
        return self._text

    def mark_changed(self) -> None:
        """To be called after a run of observations."""
        self._version = object()

    def observe_refusal(self) -> None:
        self._refused.inc()
        self.mark_changed()

    def observe_compile(self) -> None:
        self._compiles.inc()
        self.mark_changed()

    def observe_scheduler(self, scheduler: Scheduler) -> None:
        pool, block_size = scheduler.kv.pool, self._config.memory.block_size
        empty = sum(len(request.blocks) * block_size - len(request.tokens) for request in scheduler.running)
        self._running.set(len(scheduler.running))
        self._kv_usage.set(min(1, pool.used / pool.limit))
        self._kv_waste.set(empty / (pool.used * block_size) if pool.used else 0)

    def observe_admission(self, request: Request, waited: float) -> None:
        self._queue_time.observe(max(0.0, waited))
        if self._config.prefix_caching:
            self._queries.inc(request.prompt_length)
            self._hits.inc(request.cached_tokens or 0)

    def observe_step(self, plan: StepPlan, knobs: Knobs) -> None:
        self._step_tokens.observe(plan.tokens)
        self._occupancy.observe(min(1, len(plan.chunks) / knobs.max_num_seqs))
        self._budget_use.observe(plan.tokens / knobs.max_num_batched_tokens)
        if plan.preemptions:
            self._preemptions.inc(plan.preemptions)
            self._by_kind["recompute"].inc(plan.preempted_by_recompute)
            self._by_kind["swap"].inc(plan.preempted_by_swap)

    def observe_first_token(self, generation: Generation, now: float) -> None:
        self._first_token.observe(now - generation.arrival)
        self._prompt_tokens.inc(generation.request.prompt_length)

    def observe_output(self, tokens: int, gaps: Sequence[float]) -> None:
        """As in vLLM, tokens that come in one step have one gap."""
        self._output_tokens.inc(tokens)
        self._gaps.observe(gaps)

    def observe_drafts(self, record: DraftRecord) -> None:
        self._drafts.inc(sum(record.drafted[:1]))
        self._draft_tokens.inc(sum(record.drafted))
        self._accepted_tokens.inc(sum(record.accepted))
        for position, count in enumerate(record.accepted):
            self._accepted_at[str(position)].inc(count)

    def observe_end(self, record: RequestRecord) -> None:
        self._ended[record.ending].inc()
        if record.ending in ("stop", "length"):
            self._latency.observe(record.latency)

    def _show(self, knobs: Knobs) -> None:
        memory, caching = self._config.memory, self._config.prefix_caching
        self._shown_knobs = knobs
        for knob in knobs:
            self._knobs.labels(self._model_name, knob.value).set(knobs[knob])
        self._cache_info.clear()
        settings = (memory.block_size, memory.blocks(knobs), knobs.gpu_memory_utilization, caching)
        self._cache_info.labels(self._model_name, *settings).set(1)

    def _gauge(self, name: str, text: str) -> Gauge:
        return Gauge(name, text, ["model_name"], registry=self.registry).labels(self._model_name)

    def _counter(self, name: str, text: str) -> Counter:
        return Counter(name, text, ["model_name"], registry=self.registry).labels(self._model_name)

    def _counters(self, name: str, text: str, label: str, values: tuple[str, ...]) -> dict[str, Counter]:
        family = Counter(name, text, ["model_name", label], registry=self.registry)
        return {value: family.labels(self._model_name, value) for value in values}

    def _histogram(self, name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
        family = Histogram(name, text, ["model_name"], buckets=buckets, registry=self.registry)
        return family.labels(self._model_name)
