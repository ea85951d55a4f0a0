"""What an engine remembers of its requests and steps, and tells the tuner. Never any text."""

import secrets
import uuid
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count, islice
from typing import Generic, Literal, Self, TypeVar

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.fingerprints import fingerprint
from setpoint_engine.core.knobs import Capacity, Knob, Knobs
from setpoint_engine.core.lease import KnobsInForce, query_number
from setpoint_engine.core.plan import StepPlan
from setpoint_engine.core.wire import is_probe

Ending = Literal["stop", "length", "abort", "error"]
Record = TypeVar("Record")
PAST_ALL_STEPS = 1 << 40  # as a cursor, it asks only where the records end
_STEPS_KEPT, _REQUESTS_KEPT, _RECORDS_PER_REPORT = 16384, 2048, 4096
_RATE_MEMORY = 0.9  # for each step
_SALT = secrets.token_bytes(16)  # it never leaves the process, so no reader of records can test a guess


@dataclass(frozen=True, slots=True)
class RequestRecord:
    trace_id: str  # the caller's X-Request-Id, which ties this to the gateway's outcome
    arrival: float  # on the engine's monotonic clock
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    first_token: float | None  # seconds from arrival, as is `latency`
    gaps_ms: tuple[int, ...]
    latency: float
    ending: Ending | Literal["shed"]
    revision: int | None  # of the knobs; None if they changed while it was open
    queued: float | None = None  # seconds from arrival to the first step that ran it
    preemptions: int = 0
    lease: str | None = None  # the trial that was in force while it was open
    prefixes: str = ""  # the `fingerprint` of what it left in the prefix cache


@dataclass(frozen=True, slots=True)
class OpenRecord:
    """A request that hasn't ended. Its tokens' times are in seconds from its arrival."""

    arrival: float
    first_token: float | None
    last_token: float | None

    @classmethod
    def of(cls, arrival: float, token_times: Sequence[float]) -> Self:
        if not token_times:
            return cls(arrival, None, None)
        return cls(arrival, token_times[0] - arrival, token_times[-1] - arrival)


def salted_prefixes(tokens: Sequence[int], scope: bytes) -> str:
    return fingerprint(tokens, scope, _SALT)


@dataclass(frozen=True, slots=True)
class DraftRecord:
    """What speculation did in a step. Each count is of decodes, for the first place ahead, and the next."""

    seconds: float  # of the step's, those spent drafting
    offered: tuple[int, ...]
    drafted: tuple[int, ...]
    accepted: tuple[int, ...]

    @classmethod
    def of(cls, plan: StepPlan, accepted: Mapping[int, int], seconds: float) -> Self:
        def reaching(lengths: Sequence[int]) -> tuple[int, ...]:
            counts = Counter(lengths)
            return tuple(accumulate(counts[length] for length in range(plan.lookahead, 0, -1)))[::-1]

        offered, drafted = [each.lookahead for each in plan.chunks], [each.drafts for each in plan.chunks]
        return cls(seconds, reaching(offered), reaching(drafted), reaching(list(accepted.values())))


@dataclass(frozen=True, slots=True)
class StepRecord:
    start: float  # on the engine's monotonic clock
    seconds: float
    revision: int
    prefill_tokens: int
    recomputed_tokens: int  # of the prefill tokens, those redone after preemption
    decodes: int
    sampled: int  # tokens of output, which accepted drafts are among
    context: int  # positions attended, summed over the step's tokens
    blocks: int
    running: int
    waiting: int
    preemptions: int
    held_by: tuple[Knob, ...]
    decode_context: int = 0  # of `context`, what decodes attended
    out_of_memory: bool = False  # the device had no room for it, so it ran in smaller parts
    drafts: DraftRecord | None = None  # while numSpeculativeTokens is above 0
    overlaps: bool = False  # with steps of other stages or ranks, so the pause after it is no cost of its own
    is_paced: bool = False  # by a slower rank, so its time isn't its own


@dataclass(frozen=True)
class EngineReport:
    """The answer to `GET /admin/records`."""

    instance: str  # new with each process, which voids old cursors
    now: float
    config: SchedulerConfig
    knobs: Knobs
    revision: int
    revision_start: float
    lease: str | None  # the trial that the knobs are on loan to
    steps: list[StepRecord]
    step_cursor: int
    requests: list[RequestRecord]
    request_cursor: int
    first_tokens: dict[str, float]  # of open requests, by trace id: seconds from arrival
    open: list[OpenRecord] = field(default_factory=list)  # only with `open` in the query


@dataclass(frozen=True)
class Claimed:
    """The answer to `PUT /admin/claim`."""

    own_knobs: Knobs
    capacity: Capacity
    model: str
    settings: str  # what else shapes its steps, such as its precision


@dataclass(frozen=True)
class FixedKnobs:
    """The answer from `/admin`, with status 501, of an engine that serves but can't be tuned."""

    why: str
    knobs: Knobs
    capacity: Capacity


class Ring(Generic[Record]):
    """The newest records, read by cursor: the count of records ever appended."""

    def __init__(self, size: int) -> None:
        self._records: deque[tuple[int, Record]] = deque(maxlen=size)  # each with the cursor past it
        self._cursors = count(1)

    def append(self, record: Record) -> None:
        self._records.append((next(self._cursors), record))

    def since(self, cursor: int, limit: int) -> tuple[list[Record], int]:
        """The newest `limit` records past the cursor, and the cursor to pass next."""
        records = self._records.copy()  # in one piece, since another thread may append
        appended = records[-1][0] if records else 0
        unread = islice(reversed(records), min(max(0, appended - cursor), limit))
        return [record for _, record in unread][::-1], appended


class PrefillRate:
    """Prompt tokens a second, over the recent steps that had any."""

    def __init__(self) -> None:
        self._tokens = self._seconds = 0.0

    def observe(self, step: StepRecord) -> None:
        if step.prefill_tokens:
            self._tokens = _RATE_MEMORY * self._tokens + step.prefill_tokens
            self._seconds = _RATE_MEMORY * self._seconds + step.seconds

    @property
    def value(self) -> float:
        return self._tokens / self._seconds if self._seconds else 0.0


class Ledger:
    """An engine's recent records, on either runtime. A probe's are kept apart, so that they count nowhere."""

    def __init__(self) -> None:
        self.prefill_rate = PrefillRate()
        self._users, self._probes = (
            (Ring[StepRecord](_STEPS_KEPT), Ring[RequestRecord](_REQUESTS_KEPT)) for _ in range(2)
        )
        self._instance = uuid.uuid4().hex

    def add_request(self, record: RequestRecord) -> None:
        _, requests = self._probes if is_probe(record.trace_id) else self._users
        requests.append(record)

    def add_step(self, step: StepRecord, *, is_for_probe: bool) -> None:
        steps, _ = self._probes if is_for_probe else self._users
        steps.append(step)
        self.prefill_rate.observe(step)

    def report(
        self,
        query: Mapping[str, str],
        config: SchedulerConfig,
        knobs: KnobsInForce,
        still_open: Sequence[tuple[str, OpenRecord]],
        now: float,
    ) -> EngineReport:
        """With `request` in the query, it has no steps, and all the records that have that trace id.

        `still_open` are by trace id. Read before this call, one that ends meanwhile isn't missed.
        """
        step_ring, request_ring = self._probes if "probe" in query else self._users
        steps, step_cursor = step_ring.since(int(query_number(query, "steps")), _RECORDS_PER_REPORT)
        requests, cursor = request_ring.since(int(query_number(query, "requests")), _RECORDS_PER_REPORT)
        if (only := query.get("request")) is not None:
            steps, kept = [], request_ring.since(0, _REQUESTS_KEPT)[0]
            requests = [each for each in kept if each.trace_id == only]
        users = [(key, each) for key, each in still_open if not is_probe(key)]
        first_tokens = {key: each.first_token for key, each in users[::-1] if key and each.first_token}
        in_force = knobs.current, knobs.revision, knobs.revision_start, knobs.lease
        asked_for = [each for _, each in users] if "open" in query else []
        return EngineReport(
            self._instance,
            now,
            config,
            *in_force,
            steps,
            step_cursor,
            requests,
            cursor,
            first_tokens,
            asked_for,
        )
