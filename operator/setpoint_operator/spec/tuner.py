"""The LLMTuner type."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from setpoint_engine.core.knobs import Knob
from setpoint_operator.spec.deployment import SloSpec
from setpoint_operator.spec.knobs import TunerBounds
from setpoint_operator.spec.rules import ObjectName, check_one_of, matching, shaped
from setpoint_operator.spec.section import Section
from setpoint_tuner.policy import Mode

ONLY_UNDER_UP = "endpoints and routerMetrics are for `setpoint up`; on a cluster, give targetRef"
_VERSION = "[a-z][-a-z0-9.]*/v[0-9a-z]+"
_HOST = r"https?://([-\w.]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?"
_Endpoint = Annotated[
    str,
    Field(max_length=300),
    matching(f"{_HOST}(/v1)?/?", "must be a URL such as http://127.0.0.1:8001"),
    AfterValidator(lambda url: url.rstrip("/").removesuffix("/v1")),
]
_MetricsUrl = Annotated[
    str,
    Field(max_length=300),
    matching(f"{_HOST}/[!-~]+", "must be a URL such as http://127.0.0.1:9090/metrics"),
]


class TargetRef(Section):
    api_version: (
        Annotated[str, shaped(_VERSION, longest=100), matching(_VERSION, "must be such as apps/v1")] | None
    ) = None
    """By default, that kind's v1."""
    kind: Literal["Deployment", "StatefulSet", "LeaderWorkerSet", "InferencePool"]
    """What selects the pods."""
    name: ObjectName
    """Its name, in this namespace."""


class TunerTuningSpec(Section):
    mode: Mode = Mode.RECOMMEND
    """Recommend only suggests knobs, and Apply tunes live."""
    bounds: TunerBounds = TunerBounds()
    """Limits on what the tuner may choose. It never goes past the pods' own flags."""

    def ends(self, end: Literal["min", "max"]) -> dict[Knob, float]:
        bounds = self.bounds.model_dump(exclude_none=True)
        return {Knob(name): each[end] for name, each in bounds.items() if end in each}


class TunerSpec(Section):
    target_ref: TargetRef | None = None
    """The vLLM pods to tune. They need the patch from `setpoint attach`."""
    endpoints: Annotated[list[_Endpoint], Field(min_length=1, max_length=256)] | None = None
    """Under `setpoint up`, in place of targetRef: each engine's own URL."""
    router_metrics: Annotated[list[_MetricsUrl], Field(max_length=16)] | None = None
    """Under `setpoint up`: where llm-d's endpoint pickers serve their metrics."""
    slo: SloSpec = SloSpec()
    """The latency targets: any of the three."""
    tuning: TunerTuningSpec = TunerTuningSpec()
    """How the knobs are tuned."""
    price_per_hour: float | None = Field(None, ge=0, le=1_000_000, strict=True)
    """What one replica costs, in any currency. Status then gives the cost of a million tokens."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_one_of(self, "targetRef", "endpoints")
        if self.endpoints and len(set(self.endpoints)) < len(self.endpoints):
            raise ValueError("endpoints must all be different")
        lowest, highest = self.tuning.ends("min"), self.tuning.ends("max")
        for knob, low in lowest.items():
            for limit in filter(None, (knob, knob.at_most)):
                if low > highest.get(limit, low):
                    raise ValueError(f"tuning.bounds.{knob}.min must be at most tuning.bounds.{limit}.max")
        return self
