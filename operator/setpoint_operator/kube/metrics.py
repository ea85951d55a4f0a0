"""The operator's Prometheus metrics: its own health, and each resource's status as series."""

import math
from collections import Counter as Tally
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from setpoint_operator.kube.objects.common import Owner
from setpoint_operator.spec.units import seconds
from setpoint_operator.status import Status, TunerStatus
from setpoint_tuner.forecast import Range
from setpoint_tuner.state import Result, TunerState

_BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 30)
_TRUTH = {"True": 1, "False": 0, "Unknown": -1}
# Each is a gauge named setpoint_deployment_NAME, and labelled with its namespace and deployment.
_SERIES = {
    "condition": "By condition: 1 if true, 0 if false, -1 if unknown.",
    "replicas": "Engines that exist.",
    "ready_replicas": "Engines that take requests.",
    "ready_gateways": "Gateways that take its requests.",
    "engine_restarts": "Engines that have crashed or hung, since the resource was created.",
    "autoscaled_replicas": "Engines that the autoscaler wants.",
    "wanted_replicas": "Replicas that an LLMTuner's workload should have.",
    "concurrency_per_replica": "Predicted: the most requests that a replica can keep open within the SLO.",
    "locked_out_tenants": "Tenants with no usable key, up to 16.",
    "tokens_per_second": "Observed: output tokens a second.",
    "slo_target_seconds": "The SLO, by target.",
    "slo_measured_seconds": "Observed: the percentile, by target. Infinite where it falls on lost requests.",
    "slo_observed_missed_ratio": "Observed: the share that misses, by target and bound.",
    "knob": "The promoted value, by knob.",
    "trial_running": "1 during a trial.",
    "trials_started": "Trials since the resource was created.",
    "recent_trials": "Trials in the status's history, by result.",
    "trial_knob": "The value in the running trial, or else in the last, by knob.",
    "trial_predicted_gain": "Predicted: how many times the capacity that trial gives, before it ran.",
    "trial_revised_gain": "Predicted: the same, once the simulator had been fitted to that trial's steps.",
    "predicted_gain_ratio": "Predicted: the promoted knobs' capacity over the spec's, by bound.",
    "twin_error_ratio": "The simulator's error on what came after its fit. The label of is steps or latency.",
    "twin_trusted": "1 while the simulator is trusted. Otherwise capacity, headroom and gain are absent.",
    "forecast_timestamp_seconds": "When the simulator last made its predictions.",
    "offered_tokens_per_second": "Observed: what one replica is asked for, with what was shed.",
    "capacity_tokens_per_second": "Predicted: what one replica gives within the SLO. None in a closed loop.",
    "predicted_capacity_tokens_per_second": "Predicted: the same, by bound.",
    "measured_capacity_tokens_per_second": "Measured: what one replica gave a probe, by setting and bound.",
    "measured_gain_ratio": "Measured: capacity over that of the spec's knobs, by setting and bound.",
    "measured_timestamp_seconds": "When a probe last ended with a measurement.",
    "probe_running": "1 during a probe.",
    "headroom_ratio": "Predicted: how much more load fits within the SLO.",
    "price_per_hour": "What one replica costs.",
    "cost_per_million_tokens": "Of output. The label at is the observed load, or the predicted capacity.",
}
_Sample = tuple[str, dict[str, str], float | None]


class Deployment(NamedTuple):
    owner: Owner
    status: Status
    price: float | None


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._deployments: Callable[[], Sequence[Deployment]] = list
        self._leader = Gauge("setpoint_operator_leader", "1 on the pod that leads.", registry=registry)
        self._failures = Counter(
            "setpoint_operator_failed_passes", "Reconciles that failed.", registry=registry
        )
        self._duration = Histogram(
            "setpoint_operator_pass_seconds",
            "How long one reconcile took.",
            buckets=_BUCKETS,
            registry=registry,
        )
        self._lateness = Histogram(
            "setpoint_operator_pass_lateness_seconds",
            "How late a reconcile, which checks a trial's guard, ended for a deployment with a ready engine.",
            buckets=_BUCKETS,
            registry=registry,
        )

    def lead(self, deployments: Callable[[], Sequence[Deployment]]) -> None:
        self._deployments = deployments
        self._leader.set(1)

    def observe_pass(self, duration: float, *, late_by: float | None) -> None:
        self._duration.observe(duration)
        if late_by is not None:
            self._lateness.observe(max(0, late_by))

    def observe_failure(self) -> None:
        self._failures.inc()

    def renderer(self) -> Callable[[], bytes]:
        """Takes the statuses now. The rendering, which is slow for hundreds, can then run in a thread."""
        deployments = _Deployments(self._deployments())
        return lambda: generate_latest(self._registry) + generate_latest(deployments)


class _Deployments(Collector):
    def __init__(self, deployments: Sequence[Deployment]) -> None:
        self._deployments = deployments

    def collect(self) -> Iterator[Metric]:
        families = {
            name: Metric(f"setpoint_deployment_{name}", text, "gauge") for name, text in _SERIES.items()
        }
        for owner, status, price in self._deployments:
            whose = {"namespace": owner.namespace, "deployment": owner.name}
            whose |= {"kind": owner.kind} if isinstance(status, TunerStatus) else {}
            for name, labels, value in _samples(status, price):
                if value is not None:  # unknown is absent, never zero
                    families[name].add_sample(families[name].name, whose | labels, value)
        yield from families.values()


def _samples(status: Status, price: float | None) -> Iterator[_Sample]:
    for condition in status.conditions:
        yield "condition", {"condition": condition.type}, _TRUTH[condition.status]
    yield "replicas", {}, status.replicas
    yield "ready_replicas", {}, status.ready_replicas
    yield "ready_gateways", {}, status.ready_gateways
    yield "engine_restarts", {}, status.engine_restarts or 0
    if isinstance(status, TunerStatus):
        yield "wanted_replicas", {}, status.wanted_replicas
        yield "concurrency_per_replica", {}, status.concurrency_per_replica
    elif status.autoscaling:
        yield "autoscaled_replicas", {}, status.autoscaling.replicas
    yield "locked_out_tenants", {}, len(status.locked_out_tenants or {})
    yield "tokens_per_second", {}, status.tokens_per_second
    yield "price_per_hour", {}, price
    for target, reading in status.slo.targets.items() if status.slo else ():
        yield "slo_target_seconds", {"target": target}, _seconds(reading.target)
        yield "slo_measured_seconds", {"target": target}, _seconds(reading.measured)
        yield from _range_samples("slo_observed_missed_ratio", reading.missed_share, target=target)
    if status.tuning:
        yield from _tuning_samples(status.tuning)


def _tuning_samples(tuning: TunerState) -> Iterator[_Sample]:
    last = tuning.trials[-1] if tuning.trials else None
    tried, results = tuning.trial or last, Tally(trial.result for trial in tuning.trials)
    for knob in tuning.knobs:
        yield "knob", {"knob": knob}, tuning.knobs[knob]
        yield "trial_knob", {"knob": knob}, tried.knobs[knob] if tried else None
    for result in Result:
        yield "recent_trials", {"result": result}, results[result]
    yield "trial_running", {}, tuning.trial is not None
    yield "trials_started", {}, tuning.trials_run
    if tried and not (tried.prediction and tried.prediction.from_none):  # then a ratio would mean nothing
        yield "trial_predicted_gain", {}, tried.prediction.gain if tried.prediction else None
        yield "trial_revised_gain", {}, last.gain if last and tried is last else None
    yield from _range_samples("predicted_gain_ratio", tuning.gain.capacity if tuning.gain else None)
    yield "probe_running", {}, bool(tuning.probes and tuning.probes.running)
    if measurement := tuning.probes and tuning.probes.measurement:
        yield "measured_timestamp_seconds", {}, measurement.time
        for each in () if measurement.is_outdated else measurement.results:
            yield from _range_samples("measured_capacity_tokens_per_second", each.range, setting=each.name)
            yield from _range_samples("measured_gain_ratio", each.gain, setting=each.name)
    if forecast := tuning.forecast:
        yield "twin_error_ratio", {"of": "steps"}, forecast.step_error
        yield "twin_error_ratio", {"of": "latency"}, forecast.latency_error
        yield "headroom_ratio", {}, forecast.headroom
        yield "twin_trusted", {}, forecast.trusted
        yield "capacity_tokens_per_second", {}, forecast.capacity
        if forecast.capacity is not None:
            yield from _range_samples("predicted_capacity_tokens_per_second", forecast.capacity_range)
        yield "forecast_timestamp_seconds", {}, forecast.time
        yield "offered_tokens_per_second", {}, forecast.offered
        yield "cost_per_million_tokens", {"at": "load"}, forecast.cost_per_million_tokens
        yield "cost_per_million_tokens", {"at": "capacity"}, forecast.cost_at_capacity


def _range_samples(name: str, figure: Range | None, **labels: str) -> Iterator[_Sample]:
    for bound, value in figure or ():
        yield name, labels | {"bound": bound}, value


def _seconds(shown: str | None) -> float | None:
    if shown is None:
        return None
    return math.inf if shown == "lost" else seconds(shown)
