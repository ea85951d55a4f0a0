"""The knobs in force. A trial's lease, and a tuner's claim on the engine, end without anyone's help."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from setpoint_engine.core.errors import RequestError, SettingError
from setpoint_engine.core.knobs import Knobs

_DEFAULT_LEASE_SECONDS = 60


class ClaimedError(Exception):
    """The engine isn't the caller's to tune."""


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
class Claim:
    """Of a tuner that doesn't own the engine. When it ends, the engine is left as it was found."""

    holder: str
    own_knobs: Knobs
    expiry: float


@dataclass(frozen=True)
class KnobsInForce:
    current: Knobs
    last_good: Knobs  # the last that were set without a lease
    revision_start: float
    revision: int = 0
    lease: str | None = None
    expiry: float = math.inf
    claim: Claim | None = None

    def set(self, knobs: Knobs, lease: Lease | None, now: float) -> "KnobsInForce":
        for knob in set(knobs) - set(self.current):
            raise SettingError(f"{knob} moves only on the bundled engine, started with {knob.needs} decoding")
        moved = self
        if knobs != self.current:
            moved = replace(self, current=knobs, revision=self.revision + 1, revision_start=now)
        if lease:
            return replace(moved, lease=lease.name, expiry=now + lease.seconds)
        return replace(moved, last_good=knobs, lease=None, expiry=math.inf)

    def claimed(self, query: Mapping[str, str], now: float) -> "KnobsInForce":
        """Starts or renews the claim of `holder` for so many `seconds`. With 0, it ends."""
        if not (holder := query.get("holder")):
            raise RequestError("holder must name the tuner", "holder")
        if self.claim:
            self.check_holder(query)
        own = self.claim.own_knobs if self.claim else self.last_good
        return replace(self, claim=Claim(holder, own, now + query_number(query, "seconds")))

    def check_holder(self, query: Mapping[str, str]) -> None:
        """Knobs that came after their claim had ended would pass for the engine's own."""
        if (holder := query.get("holder")) and holder != (self.claim and self.claim.holder):
            raise ClaimedError(
                f"it is claimed by {self.claim.holder}" if self.claim else f"the claim of {holder} has ended"
            )

    @property
    def next_expiry(self) -> float:
        return min(self.expiry, self.claim.expiry) if self.claim else self.expiry

    def at(self, now: float) -> "KnobsInForce":
        if (claim := self.claim) and now >= claim.expiry:
            return replace(self.set(claim.own_knobs, None, claim.expiry), claim=None)
        return self.set(self.last_good, None, self.expiry) if now >= self.expiry else self


def query_number(query: Mapping[str, str], name: str, default: float = 0) -> float:
    try:
        value = float(query.get(name, default))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise RequestError(f"{name} must be a number of at least 0", name)
    return value
