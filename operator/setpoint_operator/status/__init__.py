"""The resources' status. Stored on clusters and in state files, so field names are a released format."""

from enum import StrEnum
from typing import Literal

from pydantic import Field

from setpoint_operator.status.rollout import RolloutState
from setpoint_tuner.forecast import Kind, Range
from setpoint_tuner.scaling.autoscaler import ScalingState
from setpoint_tuner.slo import Target, Verdict
from setpoint_tuner.state import TunerState
from setpoint_tuner.stored import Stored, StoredKnobs, Timestamp

Truth = Literal["True", "False", "Unknown"]


class Condition(Stored):
    type: str
    status: Truth
    reason: str
    message: str
    observed_generation: int
    last_transition_time: Timestamp


class TargetStatus(Stored):
    target: str
    measured: str | None = Field(
        None, description="The observed percentile, or `lost` if it falls on failed requests."
    )
    verdict: Verdict
    missed_share: Range | None = Field(
        None, description="The range of the share of requests, or of gaps, that miss it."
    )
    since: Timestamp | None = None


class SloStatus(Stored):
    kind: Kind | None = None
    seen_by: Literal["Engines", "EnginesAndRouter"] | None = Field(
        None, description="For an LLMTuner: whether the verdict counts the router's queue."
    )
    verdict: Verdict = Field(description="Whether every target holds.")
    percentile: float
    measured: str | None = Field(
        None, description="The P95 column: the percentile that is nearest its target."
    )
    target: str | None = Field(None, description="The TARGET column: that target.")
    targets: dict[Target, TargetStatus] = Field(
        default_factory=dict, description="Each target, with its own verdict."
    )


class EngineDefaults(Stored):
    knobs: StoredKnobs  # at the engine's capacity
    subject: str  # the model and resources that they are for


class AdapterState(StrEnum):
    PENDING = "Pending"  # no engine is ready to load it
    LOADING = "Loading"
    READY = "Ready"
    FAILED = "Failed"


class AdapterStatus(Stored):
    name: str
    model: str
    state: AdapterState
    message: str | None = None


class Incident(Stored):
    time: Timestamp
    member: str  # the pod, or the process
    reason: Literal["EngineRestarted", "GatewayRestarted", "Evicted"]
    cause: str


class QueueStatus(Stored):
    waiting: int = Field(description="Requests that wait for their first token.")
    shed_in_last_minute: int = Field(description="Requests refused as overload.")


class ResourceStatus(Stored):
    observed_generation: int = Field(-1, description="The generation of the spec that this status describes.")
    conditions: list[Condition] = []

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)

    def as_json(self) -> dict[str, object]:
        return self.model_dump(mode="json", exclude_none=True)


class GatewayScaling(Stored):
    replicas: int
    needed_at: Timestamp


_SCALING = "How many gateways run, while they are too busy for the spec's replicas."


class GatewayStatus(ResourceStatus):
    conditions: list[Condition] = Field(
        [],
        description="Ready, Reconciling, Stalled, NamesUnique, TenantsReady, StoreReady and RouteAccepted.",
    )
    ready_replicas: int = Field(0, description="Gateways that take requests.")
    gateway_scaling: GatewayScaling | None = Field(None, description=_SCALING)
    url: str | None = Field(None, description="Where clients send requests.")
    models: dict[str, str] = Field(
        {}, description="Each model and adapter, with the deployment that serves it."
    )
    locked_out_tenants: dict[str, str] | None = Field(
        None, description="Tenants that have no usable key, each with the reason."
    )


class Status(ResourceStatus):
    conditions: list[Condition] = Field(
        [],
        description="Ready, Reconciling, Stalled, SLOMet, Tuning, TenantsReady, StoreReady, AdaptersReady,"
        " Joined and RouteAccepted.",
    )
    replicas: int = Field(0, description="Engines that exist.")
    ready_replicas: int = Field(0, description="Engines that take requests.")
    ready_gateways: int | None = Field(None, description="Gateways that take its requests.")
    engine_restarts: int | None = Field(None, description="Engines that have crashed or hung, in all.")
    incidents: list[Incident] | None = Field(
        None, description="The last restarts and evictions, with their causes."
    )
    queue: QueueStatus | None = Field(
        None, description="Observed: requests that wait for their first token, and those just shed."
    )
    selector: str | None = Field(None, description="Selects the engine pods, for the scale subresource.")
    gateway_scaling: GatewayScaling | None = Field(None, description=_SCALING)
    url: str | None = Field(None, description="Where clients send requests.")
    tokens_per_second: float | None = Field(
        None, description="Observed output tokens a second, over the last 30 s."
    )
    headroom: float | None = Field(
        None, description="Predicted: how much more load fits within the SLO. 0.4 is 40%."
    )
    cost_per_million_tokens: float | None = Field(
        None, description="Of output, at today's load, in the currency of spec.pricePerHour."
    )
    slo: SloStatus | None = Field(None, description="Observed percentiles, beside their targets.")
    tuning: TunerState | None = Field(None, description="The promoted knobs, and recent trials.")
    engine_defaults: EngineDefaults | None = Field(
        None, description="On vLLM: the capacity and the memory share that it chose for its device."
    )
    autoscaling: ScalingState | None = Field(None, description="How many engines are wanted, and why.")
    locked_out_tenants: dict[str, str] | None = Field(
        None, description="Tenants that have no usable key, each with the reason."
    )
    awaits_edit_of: str | None = Field(
        None, description="A digest of the spec, while nothing may roll because the stable revision was lost."
    )
    model_commit: str | None = Field(None, description="For a model from the hub: the commit that is served.")
    rollout: RolloutState | None = Field(
        None, description="The stable revision, any that is being checked or tried, and recent canaries."
    )
    adapters: list[AdapterStatus] | None = Field(
        None, description="Each adapter's worst state on any engine."
    )

    def count_wanted(self) -> int | None:
        return self.autoscaling.replicas if self.autoscaling else None


class FoundEngines(Stored):
    """Someone else's, as their own flags have them."""

    model: str
    settings: str
    knobs: StoredKnobs
    max_num_seqs: int  # the capacity, as is the next
    max_num_batched_tokens: int


class TunerStatus(Status):
    conditions: list[Condition] = Field([], description="Ready, Reconciling, Stalled, SLOMet and Tuning.")
    ready_replicas: int = Field(0, description="Engines that it reads and can tune.")
    wanted_replicas: int | None = Field(None, description="For your autoscaler. Setpoint scales nothing.")
    concurrency_per_replica: int | None = Field(
        None, description="Predicted: the most requests that a replica can keep open within the SLO."
    )
    engines: FoundEngines | None = Field(
        None, description="The model, and the knobs that the pods' flags give."
    )
    unattached_pods: dict[str, str] | None = Field(
        None, description="Pods that it can't tune, each with what to do. At most 16 are named."
    )

    def count_wanted(self) -> int | None:
        """The autoscaler's own count is of engines, and falls even while demand may be hidden."""
        return self.wanted_replicas
