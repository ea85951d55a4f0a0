"""The knobs in force, and the lease that ends a trial without anyone's help."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from setpoint_engine.core.errors import RequestError, SettingError
from setpoint_engine.core.knobs import Knobs

_DEFAULT_LEASE_SECONDS = 60


@dataclass(frozen=True)
class Lease:
    name: str
    seconds: float

    @classmethod
    def asked_by(cls, query: Mapping[str, str]) -> Self | None:
        if not query.keys() & {"lease", "leaseSeconds"}:
            return None
        seconds = query_number(query, "leaseSeconds", _DEFAULT_LEASE_SECONDS)
        return cls(query.get("lease", "manual")[:64], seconds)


@dataclass(frozen=True)
class KnobsInForce:
    current: Knobs
    last_good: Knobs  # the last that were set without a lease
    revision_start: float
    revision: int = 0
    lease: str | None = None
    expiry: float = math.inf

    def set(self, knobs: Knobs, lease: Lease | None, now: float) -> "KnobsInForce":
        for knob in set(knobs) - set(self.current):
            raise SettingError(f"{knob} moves only on the bundled engine, started with {knob.needs} decoding")
        moved = self
        if knobs != self.current:
            moved = replace(self, current=knobs, revision=self.revision + 1, revision_start=now)
        if lease:
            return replace(moved, lease=lease.name, expiry=now + lease.seconds)
        return replace(moved, last_good=knobs, lease=None, expiry=math.inf)

    def at(self, now: float) -> "KnobsInForce":
        return self.set(self.last_good, None, self.expiry) if now >= self.expiry else self


def query_number(query: Mapping[str, str], name: str, default: float = 0) -> float:
    try:
        value = float(query.get(name, default))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise RequestError(f"{name} must be a number of at least 0", name)
    return value
