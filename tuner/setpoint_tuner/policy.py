"""What the user asked of the tuner."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

from setpoint_engine.core.knobs import Capacity, Knob, Knobs
from setpoint_tuner.slo import Slo

# The rest is left for what the engine's accounting can't see.
DEFAULT_MOST_MEMORY = 0.95
LEAST_MEMORY = 0.01


class Mode(StrEnum):
    APPLY = "Apply"
    RECOMMEND = "Recommend"
    DISABLED = "Disabled"


class Probes(StrEnum):
    NEVER = "Never"
    SPARE = "Spare"
    EXTRA = "Extra"


@dataclass(frozen=True)
class Policy:
    mode: Mode = Mode.APPLY
    slo: Slo = field(default_factory=Slo)
    given: Mapping[Knob, float] = field(default_factory=dict)  # the knobs that the spec sets
    lowest: Mapping[Knob, float] = field(default_factory=dict)
    highest: Mapping[Knob, float] = field(default_factory=dict)
    capacity: Capacity = field(default_factory=Capacity)
    subject: str = ""  # names the model and its resources; what was learned on another doesn't carry over
    hourly_price: float | None = None  # of one replica
    defaults: Knobs | None = field(default_factory=Knobs)  # None until an engine has said what they are
    set_at_start: frozenset[Knob] = frozenset()  # knobs that can't move while this engine runs
    is_autoscaled: bool = False
    is_attached: bool = False  # the engines and their router are someone else's

    @property
    def knobs(self) -> list[Knob]:
        """Those that its engines have."""
        return list(self.defaults or Knobs())

    def without(self, knob: Knob) -> "Policy":
        """For an engine that doesn't have that knob."""
        given = {each: value for each, value in self.given.items() if each is not knob}
        defaults = self.defaults and replace(self.defaults, **{knob.attribute: None})  # type: ignore[arg-type]
        return replace(self, given=given, defaults=defaults)

    def bounds(self, knob: Knob) -> tuple[float, float]:
        if knob in self.set_at_start:
            return (value := self.given.get(knob, (self.defaults or Knobs())[knob]), value)
        low = self.lowest.get(knob, LEAST_MEMORY if knob is Knob.MEMORY else knob.least)
        high = self.capacity.ceiling(knob)
        if knob is Knob.MEMORY:
            low = min(low, self.given.get(knob, low))
            high = max(DEFAULT_MOST_MEMORY, low, self.given.get(knob, 0))
        return low, min(self.highest.get(knob, high), self.capacity.ceiling(knob))

    def clamp(self, knob: Knob, value: float) -> float:
        low, high = self.bounds(knob)
        return min(max(value, low), high)

    def fit(self, wanted: Knobs, fixed: Mapping[Knob, float]) -> Knobs:
        """`fixed` exactly, and the other knobs as near `wanted` as it and the bounds allow."""
        values = {knob: fixed.get(knob, self.clamp(knob, wanted[knob])) for knob in self.knobs}
        for limit in (knob for knob in Knob if knob.at_least):
            if limit not in fixed:
                floor = max(fixed.get(knob, self.bounds(knob)[0]) for knob in limit.at_least)
                values[limit] = max(self.clamp(limit, values[limit]), floor)
            for knob in set(limit.at_least) - fixed.keys():
                values[knob] = min(self.clamp(knob, values[knob]), values[limit])
        return Knobs().updated(values)

    @property
    def start(self) -> Knobs:
        return self.fit(self.defaults or Knobs(), self.given)

    def nearest(self, wanted: Mapping[Knob, float]) -> Knobs:
        """Legal knobs from any values."""
        values = {
            knob: self.clamp(knob, round(wanted[knob], None if knob.whole else 2)) for knob in self.knobs
        }
        within = {knob: min(value, values[knob.at_most or knob]) for knob, value in values.items()}
        return self.fit(Knobs().updated(within), {})

    def as_patch(self, knobs: Knobs) -> str:
        """A knob that is set at start is left out, since writing it down would roll the engines."""
        live = (knob for knob in self.knobs if knob not in self.set_at_start)
        return "spec:\n  engine:\n" + "".join(f"    {knob}: {knobs[knob]}\n" for knob in live)
