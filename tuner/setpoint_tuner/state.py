"""All that the tuner remembers. It is stored as `status.tuning`, so field names are a released format."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, PlainValidator
from pydantic.alias_generators import to_camel

from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.slo import Target

MOST_TRIALS_KEPT = 20


def format_timestamp(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _to_knobs(value: object) -> Knobs:
    if isinstance(value, Knobs):
        return value
    if not isinstance(value, dict):
        raise ValueError("must be an object of knobs")
    return Knobs().updated(value)


StoredKnobs = Annotated[
    Knobs,
    PlainValidator(_to_knobs, json_schema_input_type=dict[str, float]),
    PlainSerializer(Knobs.by_name, return_type=dict[str, int | float]),
]
Timestamp = Annotated[
    float,
    BeforeValidator(lambda time: datetime.fromisoformat(time).timestamp() if isinstance(time, str) else time),
    PlainSerializer(format_timestamp),
]


class Stored(BaseModel):
    model_config = ConfigDict(
        frozen=True, alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True
    )


class Phase(StrEnum):
    WAITING = "Waiting"
    OBSERVING = "Observing"
    TRIAL = "Trial"
    SETTLED = "Settled"
    BACKING_OFF = "BackingOff"
    RECOMMENDING = "Recommending"
    DISABLED = "Disabled"


class Goal(StrEnum):
    THROUGHPUT = "Throughput"  # a queue stands
    SHORTER_GAPS = "ShorterGaps"  # steps are longer than the inter-token target
    SHORTER_WAITS = "ShorterWaits"  # a latency target is missed, though no queue stands


class Result(StrEnum):
    PROMOTED = "Promoted"
    NO_GAIN = "NoGain"
    ROLLED_BACK = "RolledBack"  # it did harm
    CRASHED = "Crashed"
    VOIDED = "Voided"  # something else changed, so it shows nothing


class Estimate(Stored):
    value: float
    error: float  # the standard error of its logarithm


class Baseline(Stored):
    """How the last good knobs did just before a trial."""

    knobs: StoredKnobs
    measure: Estimate  # in the goal's unit: tokens a busy second, or seconds
    prefill_per_token: float
    prefill_tokens: int
    recomputed_share: float
    lost_share: float
    holding: list[Target]  # the targets that the trial must not break
    met: bool
    overloaded_at: float | None = None  # its tokens a busy second, if a queue was breaking the SLO


class ActiveTrial(Stored):
    number: int
    knobs: StoredKnobs
    goal: Goal
    started: Timestamp
    replica: str
    instance: str
    fleet_size: int
    baseline: Baseline
    silent_since: Timestamp | None = None  # when its engine last began not to answer

    @property
    def lease(self) -> str:
        return f"trial-{self.number}"


class FinishedTrial(Stored):
    number: int
    knobs: StoredKnobs
    against: StoredKnobs
    goal: Goal
    started: Timestamp
    ended: Timestamp
    result: Result
    reason: str
    gain: float | None = None  # how many times better on its goal


class Rest(Stored):
    """No trials for a while, because the same problem keeps defeating the search. A new one ends it."""

    until: Timestamp
    goal: Goal
    reason: str


class TunerState(Stored):
    knobs: StoredKnobs
    phase: Phase = Phase.WAITING
    message: str = ""
    recommendation: StoredKnobs | None = None
    trial: ActiveTrial | None = None
    trials: list[FinishedTrial] = []

    trials_run: int = 0
    failures: int = 0  # trials in a row with no promotion
    rest: Rest | None = None
    # The spec as last seen, to tell what the user has edited since.
    spec_knobs: dict[Knob, int | float] = {}
    subject: str = ""
    rules: str = ""
