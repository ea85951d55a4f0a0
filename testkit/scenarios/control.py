"""A control scenario: a manifest's spec, the load over time, and what happens to the deployment."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from setpoint_engine.core.config import Runtime
from setpoint_operator.manifest import parse_spec
from setpoint_operator.spec import Spec
from setpoint_operator.spec.alternatives import laid_over
from setpoint_tuner.policy import Policy
from setpoint_tuner.workload import Arrival
from testkit.processes import ROOT
from testkit.scenarios.tuner import Section, Stage

FOLDER = ROOT / "benchmarks/control/scenarios"
_LONGEST_SECONDS, _MOST_REQUESTS = 7 * 86400, 5_000_000


class Edit(Section):
    at: NonNegativeFloat
    spec: dict[str, Any] = {}
    slower: PositiveFloat | None = None  # that revision's steps take so many times as long


class Spell(Section):
    """A noisy neighbour slows every node for a while."""

    at: NonNegativeFloat
    seconds: PositiveFloat
    slower: PositiveFloat


class ControlScenario(Stage):
    spec: dict[str, Any] = {}
    seconds: float = Field(gt=0, le=_LONGEST_SECONDS)
    rate: list[tuple[NonNegativeFloat, NonNegativeFloat]] = []
    start_seconds: NonNegativeFloat = Field(0, alias="startSeconds")
    room: PositiveInt | None = None
    edits: list[Edit] = []
    spells: list[Spell] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.rate) == bool(self.traffic.clients):
            raise ValueError("give either rate, or traffic.clients for a closed loop")
        for name, times in (("rate", [at for at, _ in self.rate]), ("edits", [e.at for e in self.edits])):
            if any(later < earlier for earlier, later in pairwise(times)):
                raise ValueError(f"{name} must be in order of time")
        if self.rate and self.rates().sum() > _MOST_REQUESTS:
            raise ValueError(f"rate and seconds may come to at most {_MOST_REQUESTS} requests")
        for spec in self.specs:
            if spec.runtime is not Runtime.SETPOINT or spec.is_shared or spec.adapters:
                raise ValueError("spec: runtime vllm, tenants, gateway.ref and adapters aren't simulated")
        return self

    @cached_property
    def specs(self) -> list[Spec]:
        """The first, and the one after each edit."""
        fields = [laid_over({"model": "/simulated"}, self.spec)]
        for edit in self.edits:
            fields.append(laid_over(fields[-1], edit.spec))
        return [parse_spec(each) for each in fields]

    @property
    def policy(self) -> Policy:
        return self.specs[0].policy()

    def with_fields(self, **fields: object) -> Self:
        return self.model_validate(self.model_dump(by_alias=True) | fields)

    def with_spec(self, changes: dict[str, Any]) -> Self:
        return self.with_fields(spec=laid_over(self.spec, changes))

    def rates(self) -> np.ndarray:
        """Requests in each second."""
        return np.interp(np.arange(0.5, self.seconds), *zip(*self.rate, strict=True))

    def spell_at(self, now: float) -> float:
        return max((each.slower for each in self.spells if 0 <= now - each.at < each.seconds), default=1)

    def arrivals(self, seed: int) -> Iterator[Arrival]:
        """The traffic's own rhythm, squeezed and stretched to follow `rate`."""
        expected = np.concatenate([[0], self.rates().cumsum()])
        seconds, so_far = np.arange(len(expected), dtype=float), 0.0
        for what in self.stream(None, seed):
            if (so_far := so_far + what.arrival) >= expected[-1]:
                return
            yield replace(what, arrival=float(np.interp(so_far, expected, seconds)))
