"""All that a rollout remembers. It is stored as `status.rollout`, so field names are a released format."""

from enum import StrEnum
from typing import Any

from setpoint_tuner.state import Result
from setpoint_tuner.stored import Stored, Timestamp


class Stage(StrEnum):
    CHECKING = "Checking"
    CANARY = "Canary"
    REPLACING = "Replacing"  # it is now the stable revision, and engines of the last one remain
    ROLLED_BACK = "RolledBack"


class Revision(Stored):
    id: str
    spec: dict[str, Any]  # the fields that a new process needs, with its knobs and their bounds
    commit: str | None = None
    has_served: bool = False
    has_split: bool = False  # its engines once loaded different commits, and were restarted for it


class Candidate(Stored):
    id: str
    stage: Stage
    since: Timestamp
    message: str = ""
    commit: str | None = None
    problem: str | None = None  # why its check fails
    unready_since: Timestamp | None = None
    spec_digest: str | None = None  # of the spec that it was rolled back under
    keeps_canary: bool = False  # while it replaces the last revision
    is_unchecked: bool | None = None  # its check had no node to run on


class FinishedCanary(Stored):
    revision: str
    against: str
    started: Timestamp
    ended: Timestamp
    result: Result
    reason: str


class RolloutState(Stored):
    stable: Revision
    candidate: Candidate | None = None
    history: list[FinishedCanary] = []
    inherits_capacity: bool | None = None  # see `migration`
