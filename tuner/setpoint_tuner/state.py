"""All that the tuner remembers. It is stored as `status.tuning`, so field names are a released format."""

import math
from dataclasses import replace
from enum import StrEnum
from typing import Any

from pydantic import Field, model_validator

from setpoint_engine.core.knobs import Knob, Knobs
from setpoint_tuner.evidence import Tally
from setpoint_tuner.forecast import Figures, Forecast, Gain, Prediction, Range
from setpoint_tuner.history import Observed
from setpoint_tuner.migration import migrated
from setpoint_tuner.probing.state import ProbeState, Setting
from setpoint_tuner.slo import Target
from setpoint_tuner.stored import Stored, StoredKnobs, Timestamp

MOST_TRIALS_KEPT = 20


class Phase(StrEnum):
    WAITING = "Waiting"
    OBSERVING = "Observing"
    TRIAL = "Trial"
    SETTLED = "Settled"
    BACKING_OFF = "BackingOff"
    RECOMMENDING = "Recommending"
    DISABLED = "Disabled"


class Result(StrEnum):
    PROMOTED = "Promoted"
    NO_GAIN = "NoGain"
    ROLLED_BACK = "RolledBack"  # it did harm
    CRASHED = "Crashed"
    VOIDED = "Voided"  # something else changed, so it shows nothing


class Stage(StrEnum):
    RUNNING = "Running"  # until its requests clear it
    REVIEW = "Review"  # the twin is scored on its requests, refitted, and asked again
    CONTROL = "Control"  # the last good knobs are back, to show whether the machine has slowed


class Baseline(Stored):
    """How the last good knobs did just before a trial. A lone replica has no other control."""

    knobs: StoredKnobs
    met: bool
    limits: dict[Target, float]
    tallies: dict[str, Tally]  # by the guard's check
    observed: Figures
    share: float | None = None  # of the requests, that someone else's router sent to its replica


class ActiveTrial(Stored):
    number: int
    knobs: StoredKnobs
    started: Timestamp
    replica: str
    instance: str
    baseline: Baseline
    prediction: Prediction | None = None
    stage: Stage = Stage.RUNNING
    stage_since: Timestamp
    reviews: int = 0
    is_borne_out: bool = False  # its requests did better than their control's, or as the twin had predicted
    measured: Figures | None = None  # observed, up to its last review
    silent_since: Timestamp | None = None  # when its engine last began not to answer

    @property
    def knobs_in_force(self) -> Knobs:
        """A control keeps the trial's pool, so that it is resized only once."""
        if self.stage is Stage.CONTROL:
            return replace(self.baseline.knobs, gpu_memory_utilization=self.knobs.gpu_memory_utilization)
        return self.knobs

    @property
    def lease(self) -> str:
        return f"trial-{self.number}"


class FinishedTrial(Stored):
    number: int
    knobs: StoredKnobs = Field(description="What was tried.")
    against: StoredKnobs = Field(description="What it would replace.")
    goal: str | None = None  # what an earlier release tried it for
    started: Timestamp
    ended: Timestamp
    result: Result = Field(description="How it ended.")
    reason: str = Field(description="The evidence.")
    # While its knobs lead to those in force, each forecast predicts it again, beside the whole gain.
    gain: float | None = Field(None, description="Predicted from its steps: times the capacity.")
    gain_range: Range | None = None
    prediction: Prediction | None = Field(None, description="From before it ran.")
    measured: Figures | None = Field(None, description="Observed during it.")
    before: Figures | None = Field(None, description="Observed just before it.")


class Rest(Stored):
    """No trials for a while, because they keep failing."""

    until: Timestamp
    reason: str
    was_met: bool | None = None  # then a miss of the SLO ends it


class Fallback(Stored):
    """Promoted knobs couldn't keep up with a load, and gave way to the spec's."""

    time: Timestamp
    knobs: StoredKnobs
    load: float  # output tokens a second, for each replica

    def __str__(self) -> str:
        return f"Back at the spec's knobs, since {self.knobs} couldn't keep up with {self.load:g} tokens/s."


class LastSearch(Stored):
    """What the last search saw, to tell when another is due, and what it concluded."""

    time: Timestamp
    requests: int
    situation: list[float]
    out_of_reach: list[Target] = []


class TunerState(Stored):
    knobs: StoredKnobs = Field(description="The knobs in force, outside a trial.")
    phase: Phase = Field(Phase.WAITING, description="What the tuner is doing.")
    message: str = Field("", description="Why.")
    recommendation: StoredKnobs | None = Field(None, description="Under Recommend: better knobs.")
    patch: str | None = Field(None, description="YAML to commit: the recommendation, or promoted knobs.")
    forecast: Forecast | None = Field(None, description="The simulator's error and predictions.")
    gain: Gain | None = Field(None, description="Predicted: what promoted knobs give over the spec's.")
    trial: ActiveTrial | None = Field(None, description="The running trial.")
    trials: list[FinishedTrial] = Field([], description=f"The last {MOST_TRIALS_KEPT} trials.")
    fallback: Fallback | None = Field(None, description="Promoted knobs that couldn't keep up with a load.")
    probes: ProbeState | None = Field(None, description="What probes measured.")
    history: list[Observed] | None = Field(
        None, description="Percentiles over time, in up to 48 points. Thinning keeps the slower of two."
    )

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

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        return migrated(stored)

    @property
    def has_unsaved_knobs(self) -> bool:
        return bool(self.patch and not self.recommendation)

    @property
    def promoted_at(self) -> float:
        """When a trial last replaced the knobs."""
        return max((each.ended for each in self.trials if each.result is Result.PROMOTED), default=-math.inf)

    @property
    def measured(self) -> Setting | None:
        """What a probe found of the knobs in force, on traffic like today's."""
        return self.probes.measurement.of(self.knobs) if self.probes and self.probes.measurement else None

    def updated(self, **changes: object) -> "TunerState":
        return self.model_copy(update=changes)
