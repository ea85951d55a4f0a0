"""All that the tuner remembers. It is stored as `status.tuning`, so field names are a released format."""

from dataclasses import replace
from enum import StrEnum

from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.forecast import Figures, Forecast, Gain, Prediction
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
    CAPACITY = "Capacity"
    # Only in what 0.1.0 stored.
    THROUGHPUT = "Throughput"
    SHORTER_GAPS = "ShorterGaps"
    SHORTER_WAITS = "ShorterWaits"


class Result(StrEnum):
    PROMOTED = "Promoted"
    NO_GAIN = "NoGain"
    ROLLED_BACK = "RolledBack"  # it did harm
    CRASHED = "Crashed"
    VOIDED = "Voided"  # something else changed, so it shows nothing


class Estimate(Stored):
    """Only in what 0.1.0 stored."""

    value: float
    error: float


class Baseline(Stored):
    """How the last good knobs did just before a trial."""

    knobs: StoredKnobs
    met: bool
    tolerated: dict[str, float] | None = None  # for each of the guard's checks, the share that may go wrong
    raised: dict[Target, float] | None = None  # targets that these knobs missed, at what they gave instead
    # Only in what 0.1.0 stored.
    holding: list[Target] | None = None
    lost_share: float | None = None
    overloaded_at: float | None = None
    measure: Estimate | None = None
    prefill_per_token: float | None = None
    prefill_tokens: int | None = None
    recomputed_share: float | None = None


class TrialWindow(Stored):
    """A trial's own window has ended with no harm, and this is how it did."""

    measured: Figures
    ended: Timestamp
    in_control: bool  # the last good knobs are back, for a window to compare it with
    in_review: bool = False  # the twin is being asked again
    measure: Estimate | None = None  # only in what 0.1.0 stored


Showing = TrialWindow  # its released name, which the stored field keeps too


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
    showing: TrialWindow | None = None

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
    gain: float | None = None  # in capacity, by the twin once it had seen the trial's steps
    prediction: Prediction | None = None
    measured: Figures | None = None


class Rest(Stored):
    """No trials for a while, because they keep failing."""

    until: Timestamp
    goal: Goal
    reason: str
    was_met: bool | None = None  # then a miss of the SLO ends it


class LastSearch(Stored):
    """What the last search saw, to tell when another is due, and what it concluded."""

    time: Timestamp
    requests: int
    situation: list[float]
    out_of_reach: list[Target] = []


class TunerState(Stored):
    knobs: StoredKnobs
    phase: Phase = Phase.WAITING
    message: str = ""
    recommendation: StoredKnobs | None = None
    patch: str | None = None  # YAML to merge into the manifest: the recommendation, or what was promoted
    forecast: Forecast | None = None
    gain: Gain | None = None
    trial: ActiveTrial | None = None
    trials: list[FinishedTrial] = []

    trials_run: int = 0
    failures: int = 0  # trials in a row with no promotion
    rest: Rest | None = None
    last_search: LastSearch | None = None
    settled_at: Timestamp | None = None  # when it first had nothing left to try, since the spec last changed
    # The spec as last seen, to tell what the user has edited since.
    spec_knobs: dict[Knob, int | float] = {}
    subject: str = ""
    rules: str = ""
    spec_changed_at: Timestamp | None = None  # earlier trials teach nothing

    @property
    def has_unsaved_knobs(self) -> bool:
        return bool(self.patch and not self.recommendation)
