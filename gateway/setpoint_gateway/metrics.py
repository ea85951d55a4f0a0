"""The gateway's metrics. Each tenant's series exist from the moment that it is configured."""

from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from setpoint_engine.core.wire import OutcomeEnding, OutcomeRecord, Usage
from setpoint_gateway.dispatcher import Dispatcher
from setpoint_gateway.fleet import Fleet
from setpoint_gateway.outcomes import OutcomeLog
from setpoint_gateway.tenants import Tenants

_LATENCIES = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_WAITS = (0.005, 0.025, *_LATENCIES)
_KINDS = ("prompt", "cached", "output")
_LIMITED = "limited"  # an ending of its own for tenants: over quota


class Metrics:
    def __init__(self, tenants: Tenants, fleet: Fleet, dispatcher: Dispatcher, outcomes: OutcomeLog) -> None:
        self._tenants, self._queue = tenants, dispatcher.queue
        self._registry = CollectorRegistry()

        self._ended = self._counter("requests", "Requests, by how they ended.", "ending")
        for ending in get_args(OutcomeEnding):
            self._ended.labels(ending)
        self.unauthorized = self._counter("unauthorized", "Requests with a missing or wrong key.")
        self.retries = self._counter("retries", "Times that a request was moved to another engine.")
        self._latency = self._histogram(
            "request_seconds", "From arrival to the end of a whole answer.", _LATENCIES
        )
        self._gauge("open_requests", "Requests in flight.").set_function(lambda: outcomes.num_open)
        self._gauge("ready_engines", "Engines that take requests.").set_function(lambda: len(fleet.ready))
        occupancy = self._gauge("engine_occupancy_ratio", "Requests in engines for each place in a batch.")
        occupancy.set_function(lambda: fleet.occupancy)

        self._queued = self._gauge("queued_requests", "Requests that wait for an engine.", "tenant")
        self._open = self._gauge("tenant_open_requests", "Requests in flight.", "tenant")
        self._requests = self._counter("tenant_requests", "Requests, by how they ended.", "tenant", "ending")
        self._tokens = self._counter(
            "tenant_tokens", "Tokens used. Cached ones are also prompt.", "tenant", "kind"
        )
        self._waits = self._histogram("queue_wait_seconds", "From arrival to an engine.", _WAITS, "tenant")
        self._first_tokens = self._histogram(
            "tenant_first_token_seconds", "From arrival to a stream's first token.", _WAITS, "tenant"
        )
        self._latencies = self._histogram(
            "tenant_request_seconds", "From arrival to the end of a whole answer.", _LATENCIES, "tenant"
        )

    def add_tenants(self) -> None:
        for tenant in self._tenants.all:
            for ending in (*get_args(OutcomeEnding), _LIMITED):
                self._requests.labels(tenant.name, ending)
            for kind in _KINDS:
                self._tokens.labels(tenant.name, kind)
            for histogram in (self._waits, self._first_tokens, self._latencies):
                histogram.labels(tenant.name)

    def observe(self, outcome: OutcomeRecord, tokens: Usage, *, is_limited: bool) -> None:
        tenant = outcome.tenant or ""
        self._ended.labels(outcome.ending).inc()
        self._requests.labels(tenant, _LIMITED if is_limited else outcome.ending).inc()
        for kind, count in zip(_KINDS, tokens, strict=True):
            if count:
                self._tokens.labels(tenant, kind).inc(count)
        if outcome.dispatch:
            self._waits.labels(tenant).observe(outcome.dispatch - outcome.arrival)
        if outcome.first_token:
            self._first_tokens.labels(tenant).observe(outcome.first_token - outcome.arrival)
        if outcome.end and outcome.ending == "ok":
            self._latency.observe(outcome.end - outcome.arrival)
            self._latencies.labels(tenant).observe(outcome.end - outcome.arrival)

    def render(self) -> bytes:
        self._open.clear()
        self._queued.clear()
        for tenant in self._tenants.all:
            self._open.labels(tenant.name).set(tenant.open_requests)
            self._queued.labels(tenant.name)
        for lane in self._queue:
            self._queued.labels(lane.tenant.name).inc(len(lane.tickets))
        return generate_latest(self._registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"setpoint_gateway_{name}", meaning, labels, registry=self._registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"setpoint_gateway_{name}", meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
        return Histogram(
            f"setpoint_gateway_{name}", meaning, labels, buckets=buckets, registry=self._registry
        )
