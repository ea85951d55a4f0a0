"""What happened to one back end during a soak. Times are on the soak's monotonic clock."""

from dataclasses import dataclass, field
from enum import StrEnum


class Ending(StrEnum):
    WHOLE = "whole"
    REFUSED = "refused"  # an explicit 4xx
    ERROR = "error"  # an explicit 5xx, or an error event in a stream
    BROKEN = "broken"  # the connection was refused, or broke in a way that any HTTP client reports
    HUNG_UP = "hung up"  # by us
    CUT_SHORT = "cut short"  # it looked complete, and wasn't
    HUNG = "hung"


@dataclass
class Request:
    start: float
    expected: tuple[Ending, ...]
    end: float | None = None
    ending: Ending | None = None
    id: str | None = None
    detail: str = ""


@dataclass
class Fault:
    kind: str
    start: float
    end: float = 0.0  # when all was well again
    engine: str | None = None  # the URL of the engine that it struck
    gateway: tuple[Ending, ...] = ()  # how it may end any request, by striking the gateway
    unrenewed: tuple[float, float] | None = None  # while the operator couldn't renew a lease
    struck_at: float | None = None  # where it first had to wait for its moment
    probe_asked_at: float | None = None

    @property
    def harmful_from(self):
        return self.struck_at or self.start


@dataclass(frozen=True)
class EngineLook:
    time: float  # when it was asked
    url: str
    knobs: dict
    lease: str | None


@dataclass(frozen=True)
class StatusLook:
    time: float
    tuning: dict  # status.tuning


@dataclass(frozen=True)
class Level:
    """One process, with no request open."""

    role: str
    mebibytes: float  # apart from the KV cache
    descriptors: int
    threads: int
    tasks: int
    kv_usage: float = 0.0
    accepted_drafts: float = 0.0
    cache_mebibytes: float = 0.0


@dataclass
class History:
    requests: list[Request] = field(default_factory=list)
    engine_of: dict[str, str | None] = field(default_factory=dict)  # by id, for requests that went wrong
    faults: list[Fault] = field(default_factory=list)
    canaries: list[str] = field(default_factory=list)  # their verdicts
    probes: list[str] = field(default_factory=list)  # how they ended
    engines: list[EngineLook] = field(default_factory=list)
    statuses: list[StatusLook] = field(default_factory=list)
    levels: list[list[Level]] = field(default_factory=list)  # the first is from before any fault
    left_behind: list[str] = field(default_factory=list)
    stuck: str | None = None  # what was waited for in vain
