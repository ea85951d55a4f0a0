"""The gateway's metrics. In an LLMGateway, a deployment's series have the label `pool`, with its name."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from setpoint_engine.core.wire import OutcomeEnding, Usage
from setpoint_gateway.accounting.bookkeeper import Bookkeeper
from setpoint_gateway.pool import Pool, Pools
from setpoint_gateway.tenancy.tenants import Tenants
from setpoint_gateway.ticket import LIMITED, Ticket

_LATENCIES = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_WAITS = (0.005, 0.025, *_LATENCIES)
_KINDS = ("prompt", "cached", "output")
MOST_PAIRS = 512  # of a tenant and a pool, with series of their own. The rest are counted by tenant alone.
_SAMPLES_AT_ONCE = 200  # a millisecond or two of writing


class Metrics:
    def __init__(self, tenants: Tenants, pools: Pools, bookkeeper: Bookkeeper) -> None:
        self._tenants, self._pools, self._bookkeeper = tenants, pools, bookkeeper
        self.registry = CollectorRegistry()
        self._pairs: set[tuple[str, str]] = set()
        self._pool_names: set[str] = set()
        self.unauthorized = self._counter("unauthorized", "Requests with a missing or wrong key.")
        self._store_up = self._gauge(
            "store_up", "1 while usage can be written. Absent with no store.", "pool"
        )

        self._ended = self._counter(
            "requests", "Requests, by ending: ok, failed, shed, rejected or abandoned.", "pool", "ending"
        )
        self._retries = self._counter("retries", "Times that a request was moved to another engine.", "pool")
        self._latency = self._histogram(
            "request_seconds", "From arrival to the end of a whole answer.", _LATENCIES, "pool"
        )
        self._open = self._gauge("open_requests", "Requests in flight.", "pool")
        self._ready = self._gauge("ready_engines", "Engines that take requests.", "pool")
        self._occupancy = self._gauge(
            "engine_occupancy_ratio", "Requests in engines for each batch slot.", "pool"
        )
        self._queued = self._gauge(
            "queued_requests", "Requests that wait for an engine, by tenant.", "pool", "tenant"
        )

        self._requests = self._counter(
            "tenant_requests",
            "Requests, by tenant and ending, which may also be limited.",
            "pool",
            "tenant",
            "ending",
        )
        self._tokens = self._counter(
            "tenant_tokens",
            "Tokens of ended requests, by tenant and kind: output, prompt, and cached, a part of prompt.",
            "pool",
            "tenant",
            "kind",
        )
        self._tenants_open = self._gauge("tenant_open_requests", "Requests in flight, by tenant.", "tenant")
        self._waits = self._histogram(
            "queue_wait_seconds", "From arrival to an engine, by tenant.", _WAITS, "tenant"
        )
        self._first_tokens = self._histogram(
            "tenant_first_token_seconds",
            "From arrival to a stream's first token, by tenant.",
            _WAITS,
            "tenant",
        )
        self._latencies = self._histogram(
            "tenant_request_seconds",
            "From arrival to the end of a whole answer, by tenant.",
            _LATENCIES,
            "tenant",
        )

    def configure(self) -> None:
        """A lone pool's tenants have their series at once. For many pools, that would be too many."""
        names = {"", *(pool.config.name for pool in self._pools)}
        for gone in self._pool_names - names:
            for each in (self._ended, self._retries, self._latency, self._requests, self._tokens):
                each.remove_by_labels({"pool": gone})
        self._pool_names, self._pairs = names, {pair for pair in self._pairs if pair[0] in names}
        for name in names:
            self._retries.labels(name)
            self._latency.labels(name)
            for ending in get_args(OutcomeEnding):
                self._ended.labels(name, ending)
        for tenant in self._tenants.all if self._pools.only else ():
            for ending in (*get_args(OutcomeEnding), LIMITED):
                self._requests.labels("", tenant.name, ending)
            for kind in _KINDS:
                self._tokens.labels("", tenant.name, kind)
            for histogram in (self._waits, self._first_tokens, self._latencies):
                histogram.labels(tenant.name)

    def observe(self, ticket: Ticket, pool: Pool | None, tokens: Usage) -> None:
        outcome, tenant = ticket.outcome, ticket.tenant.name
        name = pool.config.name if pool and pool.config.name in self._pool_names else ""
        self._ended.labels(name, outcome.ending).inc()
        if ticket.retries:
            self._retries.labels(name).inc(ticket.retries)
        pair = self._pair(name, tenant)
        self._requests.labels(*pair, ticket.ending).inc()
        for kind, count in zip(_KINDS, tokens, strict=True):
            if count:
                self._tokens.labels(*pair, kind).inc(count)
        if outcome.dispatch:
            self._waits.labels(tenant).observe(outcome.dispatch - outcome.arrival)
        if outcome.first_token:
            self._first_tokens.labels(tenant).observe(outcome.first_token - outcome.arrival)
        if outcome.end and outcome.ending == "ok":
            self._latency.labels(name).observe(outcome.end - outcome.arrival)
            self._latencies.labels(tenant).observe(outcome.end - outcome.arrival)

    async def render(self) -> bytes:
        """In slices, so that it holds up no stream. A thread would, by way of the interpreter's lock."""
        self._read_gauges()
        text = list[bytes]()
        for family in self.registry.collect():
            samples = [each for each in family.samples if not each.name.endswith("_created")]
            for first in range(0, max(1, len(samples)), _SAMPLES_AT_ONCE):
                family.samples = [
                    each._replace(labels={k: v for k, v in each.labels.items() if v or k != "pool"})
                    for each in samples[first : first + _SAMPLES_AT_ONCE]
                ]
                lines = generate_latest(_One(family))
                text.append(lines.split(b"\n", 2)[2] if first else lines)  # past its HELP and its TYPE
                await asyncio.sleep(0)
        return b"".join(text)

    def _pair(self, pool: str, tenant: str) -> tuple[str, str]:
        if pool and len(self._pairs) < MOST_PAIRS:
            self._pairs.add((pool, tenant))
        return pool if (pool, tenant) in self._pairs else "", tenant

    def _read_gauges(self) -> None:
        for gauge in (
            self._open,
            self._ready,
            self._occupancy,
            self._queued,
            self._tenants_open,
            self._store_up,
        ):
            gauge.clear()
        if self._bookkeeper.store:
            self._store_up.labels("").set(not self._bookkeeper.problem)
        for pool in self._pools:
            name, queue = pool.config.name, pool.dispatcher.queue
            self._open.labels(name).set(pool.outcomes.num_open)
            self._ready.labels(name).set(len(pool.fleet.ready))
            self._occupancy.labels(name).set(pool.fleet.occupancy)
            for lane in queue.busy:
                self._queued.labels(name, lane.tenant.name).inc(len(lane.tickets))
        for pair in self._pairs:
            self._queued.labels(*pair)
        for tenant in self._tenants.all:
            self._tenants_open.labels(tenant.name).set(tenant.open_requests)
            if self._pools.only:
                self._queued.labels("", tenant.name)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"setpoint_gateway_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"setpoint_gateway_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
        return Histogram(f"setpoint_gateway_{name}", meaning, labels, buckets=buckets, registry=self.registry)


@dataclass(eq=False)
class _One(Collector):
    family: Metric

    def collect(self) -> Iterator[Metric]:
        yield self.family
