"""All that the tuner remembers. It is stored as `status.tuning`, so field names are a released format."""

from dataclasses import replace
from enum import StrEnum

from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.forecast import Figures, Forecast, Prediction
from setpoint_tuner.slo import Target
from setpoint_tuner.stored import Stored as Stored
from setpoint_tuner.stored import StoredKnobs as StoredKnobs
from setpoint_tuner.stored import Timestamp as Timestamp
from setpoint_tuner.stored import format_timestamp as format_timestamp

MOST_TRIALS_KEPT = 20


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
    CAPACITY = "Capacity"  # the twin predicts more throughput at the SLO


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


class Showing(Stored):
    """How a trial did in its own window. It looked good, and the question left is why."""

    measure: Estimate
    measured: Figures
    ended: Timestamp
    in_control: bool  # the last good knobs are back, for a window to compare it with
    in_review: bool = False  # the twin is being asked again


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
    prediction: Prediction | None = None
    showing: Showing | None = None

    @property
    def knobs_in_force(self) -> Knobs:
        """A control window keeps a trial's smaller pool, so that it is resized only once."""
        if self.showing and self.showing.in_control:
            share = min(self.knobs.gpu_memory_utilization, self.baseline.knobs.gpu_memory_utilization)
            return replace(self.baseline.knobs, gpu_memory_utilization=share)
        return self.knobs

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
    prediction: Prediction | None = None
    measured: Figures | None = None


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
    patch: str | None = None  # YAML to merge into the manifest: the recommendation, or what was promoted
    forecast: Forecast | None = None
    trial: ActiveTrial | None = None
    trials: list[FinishedTrial] = []

    trials_run: int = 0
    failures: int = 0  # trials in a row with no promotion
    rest: Rest | None = None
    settled_at: Timestamp | None = None  # when it first had nothing left to try, since the spec last changed
    # The spec as last seen, to tell what the user has edited since.
    spec_knobs: dict[Knob, int | float] = {}
    subject: str = ""
    rules: str = ""
    spec_changed_at: Timestamp | None = None  # earlier trials teach nothing

    @property
    def has_unsaved_knobs(self) -> bool:
        return bool(self.patch and not self.recommendation)
