"""The gateway's metrics. In an LLMGateway, each series also has the label `pool`: its deployment's name."""

import asyncio
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from setpoint_engine.core.wire import OutcomeEnding, Usage
from setpoint_gateway.pool import Pool, Pools
from setpoint_gateway.tenancy.tenants import Tenants
from setpoint_gateway.ticket import LIMITED, Ticket

_LATENCIES = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_WAITS = (0.005, 0.025, *_LATENCIES)
_KINDS = ("prompt", "cached", "output")


class Metrics(Collector):
    def __init__(self, tenants: Tenants, pools: Pools) -> None:
        self._tenants, self._pools = tenants, pools
        self._by_pool = {"": _Series()}  # that one has a lone pool's, and what never reached a pool
        self.unauthorized = self._by_pool[""].counter("unauthorized", "Requests with a missing or wrong key.")

    def configure(self) -> None:
        """A lone pool's tenants have their series at once. For many pools, that would be too many."""
        self._by_pool = {
            name: self._by_pool.get(name) or _Series() for name in ("", *(p.config.name for p in self._pools))
        }
        for tenant in self._tenants.all if self._pools.only else ():
            self._by_pool[""].add_tenant(tenant.name)

    def observe(self, ticket: Ticket, pool: Pool | None, usage: Usage) -> None:
        self._by_pool.get(pool.config.name if pool else "", self._by_pool[""]).observe(ticket, usage)

    async def render(self) -> bytes:
        for pool in self._pools:
            self._by_pool[pool.config.name].read(pool)
        (open_requests := self._by_pool[""].tenants_open).clear()
        for tenant in self._tenants.all:
            open_requests.labels(tenant.name).set(tenant.open_requests)
            if self._pools.only:
                self._by_pool[""].queued.labels(tenant.name)
        return await asyncio.to_thread(generate_latest, self)  # many pools' would hold up every stream

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for name, series in self._by_pool.items():
            label = {"pool": name} if name else {}
            for each in series.registry.collect():
                family = families.setdefault(each.name, Metric(each.name, each.documentation, each.type))
                family.samples += [sample._replace(labels=sample.labels | label) for sample in each.samples]
        yield from families.values()


class _Series:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._ended = self.counter("requests", "Requests, by how they ended.", "ending")
        for ending in get_args(OutcomeEnding):
            self._ended.labels(ending)
        self._retries = self.counter("retries", "Times that a request was moved to another engine.")
        self._latency = self._histogram(
            "request_seconds", "From arrival to the end of a whole answer.", _LATENCIES
        )
        self._open = self._gauge("open_requests", "Requests in flight.")
        self._ready = self._gauge("ready_engines", "Engines that take requests.")
        self._occupancy = self._gauge("engine_occupancy_ratio", "Requests in engines for each batch slot.")

        self.queued = self._gauge("queued_requests", "Requests that wait for an engine.", "tenant")
        self.tenants_open = self._gauge("tenant_open_requests", "Requests in flight.", "tenant")
        self._requests = self.counter("tenant_requests", "Requests, by how they ended.", "tenant", "ending")
        self._tokens = self.counter(
            "tenant_tokens", "Tokens used. Cached ones are also prompt.", "tenant", "kind"
        )
        self._waits = self._histogram("queue_wait_seconds", "From arrival to an engine.", _WAITS, "tenant")
        self._first_tokens = self._histogram(
            "tenant_first_token_seconds", "From arrival to a stream's first token.", _WAITS, "tenant"
        )
        self._latencies = self._histogram(
            "tenant_request_seconds", "From arrival to the end of a whole answer.", _LATENCIES, "tenant"
        )

    def add_tenant(self, name: str) -> None:
        for ending in (*get_args(OutcomeEnding), LIMITED):
            self._requests.labels(name, ending)
        for kind in _KINDS:
            self._tokens.labels(name, kind)
        for histogram in (self._waits, self._first_tokens, self._latencies):
            histogram.labels(name)

    def observe(self, ticket: Ticket, tokens: Usage) -> None:
        outcome, tenant = ticket.outcome, ticket.tenant.name
        self._ended.labels(outcome.ending).inc()
        self._retries.inc(ticket.retries)
        self._requests.labels(tenant, ticket.ending).inc()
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

    def read(self, pool: Pool) -> None:
        self._open.set(pool.outcomes.num_open)
        self._ready.set(len(pool.fleet.ready))
        self._occupancy.set(pool.fleet.occupancy)
        self.queued.clear()
        for lane in pool.dispatcher.queue.lanes if pool.config.name else pool.dispatcher.queue:
            self.queued.labels(lane.tenant.name).inc(len(lane.tickets))

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"setpoint_gateway_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"setpoint_gateway_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
        return Histogram(f"setpoint_gateway_{name}", meaning, labels, buckets=buckets, registry=self.registry)
