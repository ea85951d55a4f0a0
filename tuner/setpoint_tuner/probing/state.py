"""What is remembered of probes, as `status.tuning.probes`. Field names are a released format."""

from enum import StrEnum

from pydantic import Field

from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.wire import PROBE_PREFIX
from setpoint_tuner.forecast import Figures, Kind, Range
from setpoint_tuner.stored import Stored, StoredKnobs, Timestamp

SPEC, PROMOTED = "spec", "promoted"  # the results that aren't alternatives


class Setting(Stored):
    """One that a probe measured, or couldn't. Loads are in output tokens a second, on one replica."""

    name: str = Field(description="spec, promoted, or an alternative's name.")
    knobs: StoredKnobs | None = Field(None, description="The knobs that were measured.")
    held_at: float | None = Field(None, description="Output tokens a second at which the SLO held, or 0.")
    missed_at: float | None = Field(None, description="And at which it was missed. Absent if it never was.")
    capacity: float | None = Field(None, description="The likeliest value between those two.")
    requests: int | None = None  # that were scored
    curve: list[Figures] | None = Field(None, description="The measured percentiles, as the load rose.")
    predicted: float | None = Field(None, description="The simulator's capacity, on the same traffic.")
    gain: Range | None = Field(None, description="Its capacity, in times that of the spec's knobs.")
    relative_cost: Range | None = Field(
        None, description="Of a token at capacity, in times that of what runs now."
    )
    cost_per_million_tokens: Range | None = Field(None, description="At capacity, with pricePerHour.")
    patch: str | None = Field(None, description="For an alternative: YAML to merge into the manifest.")
    problem: str | None = Field(None, description="Why it wasn't measured or ranked.")

    @property
    def range(self) -> Range | None:
        if not (self.held_at and self.capacity and self.missed_at):
            return None
        return Range(mean=self.capacity, low=self.held_at, high=self.missed_at)

    @property
    def capacity_in_words(self) -> str:
        if self.held_at is None:
            return "not measured"
        if not self.held_at:
            return f"under {self.missed_at:g}"
        return str(self.range or f"over {self.held_at:g}")

    def __str__(self) -> str:
        if self.held_at is None:
            return f"{self.name} wasn't measured: {self.problem}"
        if not self.held_at:
            return f"{self.name} missed the SLO at every load, down to {self.missed_at:g} tokens/s"
        gain = f", {self.gain} times the spec's knobs" if self.gain else ""
        return f"{self.name} gives {self.capacity_in_words} tokens/s within the SLO{gain}"


class Lengths(Stored):
    """The means of the requests that were copied."""

    requests: int
    prompt_tokens: float
    cached_tokens: float
    output_tokens: float  # of each choice
    choices: float = 1


class Measurement(Stored):
    kind: Kind = Kind.MEASURED
    number: int
    time: Timestamp
    about: str  # a digest of the revision, the SLO and the price
    alternatives: str  # and of those
    traffic: Lengths
    results: list[Setting] = Field(description="Each setting, cheapest first.")
    cheapest: str | None = Field(None, description="An alternative that is cheaper, beyond both ranges.")
    is_outdated: bool | None = Field(None, description="The traffic has changed since.")

    def named(self, name: str) -> Setting | None:
        return next((each for each in self.results if each.name == name), None)

    def of(self, knobs: Knobs) -> Setting | None:
        """The result that holds today for the spec's engines at these knobs."""
        ours = (each for each in self.results if each.name in (SPEC, PROMOTED) and each.knobs == knobs)
        return None if self.is_outdated else next(ours, None)


class RunningProbe(Stored):
    number: int
    cause: str
    request: str | None = None  # that it answers
    seconds: float  # for each setting
    started: Timestamp
    alive_at: Timestamp
    replica: str | None = None  # while one that serves users is lent to it
    crowd: float = 0  # sequences on each of the others, at which the gateway takes that one back

    @property
    def name(self) -> str:
        return f"{PROBE_PREFIX}{self.number}-{self.started:.0f}"


class Ending(StrEnum):
    MEASURED = "Measured"
    CUT_SHORT = "CutShort"
    REFUSED = "Refused"  # it was asked for, and couldn't start


class EndedProbe(Stored):
    number: int
    time: Timestamp
    result: Ending
    message: str
    request: str | None = None


class ProbeState(Stored):
    message: str = Field("", description="What the running probe is doing, or why none is.")
    running: RunningProbe | None = None
    last: EndedProbe | None = None
    measurement: Measurement | None = Field(None, description="Of the last probe that wasn't cut short.")
    cut_short_in_a_row: int = 0
    answered: str | None = None  # the last request that a probe was started or refused for
    waiting_since: Timestamp | None = None  # of a request, for a replica

    def updated(self, **changes: object) -> "ProbeState":
        return self.model_copy(update=changes)

    @property
    def news(self) -> str:
        """The message, unless it only repeats the measurement."""
        is_measurement = (
            self.last and self.last.result is Ending.MEASURED and self.last.message == self.message
        )
        return "" if is_measurement else self.message

    @property
    def next_number(self) -> int:
        return self.last.number + 1 if self.last else 1

    def cut_short(self, why: str, now: float) -> "ProbeState":
        if not (running := self.running):
            return self
        message = f"Probe {running.number} was cut short, and changes no figure: {why.rstrip('.')}."[:1000]
        last = EndedProbe(
            number=running.number, time=now, result=Ending.CUT_SHORT, message=message, request=running.request
        )
        return self.updated(
            running=None, last=last, message=message, cut_short_in_a_row=self.cut_short_in_a_row + 1
        )
