"""What engines, gateways and the tuner tell each other, beside OpenAI's API and `records`. Never any text.

A newer operator and gateway must serve an older engine, so a new field needs a default.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

GATEWAY_HEADER = "x-setpoint-gateway"  # the admin token, since Authorization may carry the client's key
TENANT_HEADER, PRIORITY_HEADER = "x-setpoint-tenant", "x-setpoint-priority"
REQUEST_ID_HEADER = "x-request-id"
USAGE_HEADER, USAGE_COMMENT = "x-setpoint-usage", b": usage "
TOKEN_COMMENT = b": token"  # in a stream, for a token that shows nothing yet
PROBE_PREFIX = "setpoint-probe-"  # of a probe's name, which is its lease's and starts its requests' ids
A_USER_CAME = "a user's request needed the replica"  # why a probe's loan of an engine has ended
NOT_READY = "not_ready"  # the code of a 503 that is about the engine, and not about the one request
TEXT_BODY_BYTES, MEDIA_BODY_BYTES = 4 << 20, 32 << 20  # the most, without images and with them

# What an engine starts with.
ADMIN_TOKEN_VARIABLE, KNOBS_VARIABLE = "SETPOINT_ADMIN_TOKEN", "SETPOINT_KNOBS"
ADMIN_TOKEN_FILE_VARIABLE = "SETPOINT_ADMIN_TOKEN_FILE"  # for a token that may change while it runs
GATEWAY_ONLY_VARIABLE = "SETPOINT_GATEWAY_ONLY"
COMMIT_VARIABLE = "SETPOINT_MODEL_COMMIT"  # of the hub, so that every replica loads the same
# Tells a process to stop when its stdin closes, which happens however its supervisor dies.
SUPERVISED_VARIABLE = "SETPOINT_SUPERVISED"

_FINITE = {"allow_inf_nan": False}  # for readers that validate with pydantic


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int  # of the prompt's
    output_tokens: int

    def __str__(self) -> str:
        return ",".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> "Usage | None":
        try:
            return cls(*map(int, text.split(",")))
        except (TypeError, ValueError):
            return None


class Progress(NamedTuple):
    """Of one request in an engine. A tuple, because a gateway asks for all of them many times a second."""

    trace_id: str
    priority: int
    sequences: int
    is_running: bool
    prompt_left: int
    output_tokens: int

    @property
    def has_started(self) -> bool:
        return self.is_running or self.output_tokens > 0 or not self.sequences


@dataclass(frozen=True)
class Load:
    """The answer to a gateway's `GET /ready`."""

    __pydantic_config__ = _FINITE

    gateway_only: bool
    max_num_seqs: int
    token_budget: int
    prefill_tokens_per_second: float
    kv_tokens: int
    kv_usage: float
    is_short_of_memory: bool
    requests: list[Progress]
    sends_usage: bool = True  # as USAGE_HEADER and USAGE_COMMENT, so that no answer needs parsing
    most_body_bytes: int = TEXT_BODY_BYTES
    # While it is lent to a probe: it is needed back once the other engines have so many sequences each.
    lent_until_crowd: float | None = None


@dataclass(frozen=True)
class LoanTerms:
    """The body of `PUT /admin/probe`, which starts, renews or ends the loan of an engine to a probe."""

    name: str
    seconds: float  # from now; 0 ends it
    crowd: float
    knobs: dict[str, float] | None = None  # to be tested. Until there are any, the engine only drains.


def bearer(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"}


def is_probe(name: str | None) -> bool:
    """Of a lease, or a request's id."""
    return bool(name and name.startswith(PROBE_PREFIX))


# "rejected" is the client's own fault, such as a bad field. "abandoned" is a hang-up.
OutcomeEnding = Literal["ok", "failed", "shed", "rejected", "abandoned"]


@dataclass(slots=True)
class OutcomeRecord:
    """How one request went, as its client saw it. Times are on the gateway's monotonic clock."""

    id: str
    arrival: float
    engine: str | None = None
    dispatch: float | None = None
    first_token: float | None = None
    last_token: float | None = None
    end: float | None = None
    ending: OutcomeEnding | None = None
    tenant: str | None = None
    counted: bool = True  # False for batch work, and for what a tenant sent beyond its quota or its share
    # The engine's own counts, where it gave any.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    client_id: str | None = None  # the client's own X-Request-Id, which may not be unique
    model: str | None = None
    diverted: bool = False  # it was a canary's, which had no room for it or for another in its place
    reason: str | None = None  # why it wasn't served: the code of the gateway's own error


@dataclass(frozen=True)
class GatewayReport:
    """The answer to `GET /admin/outcomes`."""

    __pydantic_config__ = _FINITE

    instance: str  # new with each process, which voids old cursors
    now: float
    cursor: int
    ready_engines: int
    ended: list[OutcomeRecord]  # past the cursor that was given
    open: list[OutcomeRecord]  # all of them, since they may be the slowest
    can_hold: bool = True  # requests, while its deployment has no engine
