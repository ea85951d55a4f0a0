"""The LLMDeployment type. It validates local manifests, and the CRD is generated from it."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from setpoint_engine.core.config import Admission, Preemption
from setpoint_engine.core.knobs import Capacity, Knob
from setpoint_operator.section import Count, Section, Share
from setpoint_operator.units import Duration, Quantity, amount, seconds
from setpoint_tuner.policy import Mode, Policy
from setpoint_tuner.slo import Slo, Target

GROUP, VERSION, KIND, PLURAL = "setpoint.dev", "v1alpha1", "LLMDeployment", "llmdeployments"
API_VERSION = f"{GROUP}/{VERSION}"
# It names a Service, and leaves room for the suffixes of its other children.
NAME_PATTERN = "^[a-z]([-a-z0-9]{0,43}[a-z0-9])?$"
NAME_RULE = "must be at most 45 lower-case letters, digits and dashes, and start with a letter"
_PLAIN_RESOURCES = ("cpu", "memory", "ephemeral-storage")


class SloSpec(Section):
    percentile: float = Field(95, ge=50, le=99.9, strict=True)
    """The share of requests, or of gaps, that must meet each target."""
    latency: Duration | None = None
    """From arrival to the last token."""
    time_to_first_token: Duration | None = None
    """From arrival to the first token."""
    inter_token_latency: Duration | None = None
    """Between two tokens, over single gaps."""


class CapacitySpec(Section):
    max_num_seqs: Count = Capacity.max_num_seqs
    """The most that maxNumSeqs can be set to without a restart."""
    max_num_batched_tokens: Count = Capacity.max_num_batched_tokens
    """The most that maxNumBatchedTokens can be set to without a restart."""


class EngineSpec(Section):
    max_num_seqs: Count | None = None
    """Starting value: most requests running at once. By default 64, or the budget if that is less."""
    max_num_batched_tokens: Count | None = None
    """Starting value: most tokens in one step. By default 2048."""
    chunk_size: Count | None = None
    """Starting value: most prompt tokens for one request in a step. By default 512, or the budget if less."""
    gpu_memory_utilization: Share | None = None
    """Starting value: the share of memory for weights, workspace and KV cache. By default 0.9."""
    max_model_len: Annotated[int, Field(ge=2, le=1 << 24, strict=True)] | None = None
    """Most tokens in a prompt and its answer together. By default, the model's own limit."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision of weights and KV cache. auto is the checkpoint's."""
    admission: Admission = Admission.MAX_UTILIZATION
    """When a waiting request may start."""
    preemption_mode: Preemption = Preemption.AUTO
    """What happens to a preempted request's KV cache."""
    capacity: CapacitySpec = CapacitySpec()
    """What the knobs can move within. Changing it restarts the engines."""


class CountRange(Section):
    min: Count | None = None
    """The least that the tuner may choose."""
    max: Count | None = None
    """The most that the tuner may choose. Equal to min, it pins the knob."""


class ShareRange(Section):
    min: Share | None = None
    """The least that the tuner may choose."""
    max: Share | None = None
    """The most that the tuner may choose. Equal to min, it pins the knob."""


class Bounds(Section):
    max_num_seqs: CountRange = CountRange()
    """By default, from 1 to the engine's capacity."""
    max_num_batched_tokens: CountRange = CountRange()
    """By default, from 1 to the engine's capacity."""
    chunk_size: CountRange = CountRange()
    """By default, from 1 to the budget."""
    gpu_memory_utilization: ShareRange = ShareRange()
    """By default, from what the model needs up to 0.95."""


class TuningSpec(Section):
    mode: Mode | None = None
    """Apply tunes live, Recommend only suggests knobs. By default Apply with an SLO, else Recommend."""
    bounds: Bounds = Bounds()
    """Limits on what the tuner may choose."""


class Resources(Section):
    requests: dict[str, Quantity] = Field({})
    """As in a Pod."""
    limits: dict[str, Quantity] = Field({})
    """As in a Pod. Locally, memory sets the engine's budget and cpu its threads."""

    @field_validator("requests", "limits")
    @classmethod
    def _check_resources(cls, quantities: dict[str, str | int]) -> dict[str, str | int]:
        for name in quantities:
            if name not in _PLAIN_RESOURCES and "/" not in name and not name.startswith("hugepages-"):
                raise ValueError(
                    f"must name {', '.join(_PLAIN_RESOURCES)} or a vendor/resource, not {name[:64]!r}"
                )
        if amount(quantities.get("memory", "1Mi")) < amount("1Mi"):
            raise ValueError(f"must give memory a unit such as Mi or Gi; {quantities['memory']} is under 1Mi")
        return quantities


class Spec(Section):
    model: str = Field(min_length=1, max_length=1024, pattern=r"^[^\x00-\x1f]+$")
    """A Hugging Face id, or a folder that the engine can read."""
    replicas: int = Field(1, ge=0, le=1024, strict=True)
    """How many engines to run."""
    slo: SloSpec = SloSpec()
    """The latency targets: any of the three."""
    engine: EngineSpec = EngineSpec()
    """Engine settings. The four knobs apply live; the others restart the engines."""
    tuning: TuningSpec = TuningSpec()
    """How the knobs are tuned."""
    resources: Resources = Resources()
    """For each engine."""

    @model_validator(mode="after")
    def _check_knobs_against_each_other(self) -> Self:
        policy = self.policy()
        for knob in Knob:
            (low, high), ceiling = policy.bounds(knob), policy.capacity.ceiling(knob)
            for field, value in (
                (f"engine.{knob}", policy.given),
                (f"tuning.bounds.{knob}.min", policy.lowest),
            ):
                if value.get(knob, 0) > ceiling:
                    raise ValueError(f"{field} must be from 1 to {ceiling}, or raise engine.capacity")
            if low > high:
                raise ValueError(f"tuning.bounds.{knob}: min ({low}) must be at most max ({high})")
            if not low <= policy.given.get(knob, low) <= high:
                raise ValueError(f"engine.{knob} must be from {low} to {high}, as tuning.bounds.{knob} says")
        budget = policy.given.get(Knob.BUDGET, policy.bounds(Knob.BUDGET)[1])
        for knob in (Knob.SEQUENCES, Knob.CHUNK):
            if policy.lowest.get(knob, 0) > budget:
                raise ValueError(
                    f"tuning.bounds.{knob}.min must be at most {Knob.BUDGET} and its max ({budget})"
                )
        policy.capacity.check(policy.start)
        return self

    def policy(self) -> Policy:
        engine, slo, bounds = self.engine.model_dump(), self.slo.model_dump(), self.tuning.bounds.model_dump()
        targets = {target: seconds(slo[target]) for target in Target if slo[target]}
        return Policy(
            mode=self.tuning.mode or (Mode.APPLY if targets else Mode.RECOMMEND),
            slo=Slo(float(self.slo.percentile), targets),
            given={knob: engine[knob] for knob in Knob if engine[knob]},
            lowest={knob: bounds[knob]["min"] for knob in Knob if bounds[knob]["min"]},
            highest={knob: bounds[knob]["max"] for knob in Knob if bounds[knob]["max"]},
            capacity=Capacity(self.engine.capacity.max_num_seqs, self.engine.capacity.max_num_batched_tokens),
            subject=f"{self.model} {self.engine.dtype} {self.resources.limits.get('memory')}",
        )
