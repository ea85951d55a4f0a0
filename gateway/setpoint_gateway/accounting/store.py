"""What a gateway and its store say to each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple, Protocol

from setpoint_gateway.tenancy.standing import Standing, Verdicts


class Account(NamedTuple):
    day: str
    tenant: str
    model: str
    deployment: str  # whose engines served it. An adapter's are its model's.


class Used(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens


@dataclass(frozen=True)
class Update:
    gateway: str
    sequence: int
    day: str
    usage: Mapping[Account, Used]  # all that this gateway has ever counted in each, so a repeat adds nothing
    prices: Mapping[str, float]  # of each deployment's engines, for a second
    seconds: float  # since its last update that was written
    standings: Sequence[Standing]
    wants_totals: bool


@dataclass(frozen=True)
class Receipt:
    last_sequence: int  # of this gateway's updates, before this one
    verdicts: Sequence[Verdicts] = ()
    totals: Mapping[str, Mapping[str, int]] | None = None  # tokens by period, and then by tenant


@dataclass(frozen=True)
class Books:
    usage: Mapping[Account, Used]
    costs: Mapping[tuple[str, str], float]  # by day and deployment


class StoreError(Exception):
    """Its message holds no password."""


class Store(Protocol):
    @property
    def shares_quotas(self) -> bool: ...

    async def write(self, update: Update) -> Receipt:
        """All of it or none."""

    async def read(self, since: date) -> Books: ...

    async def close(self) -> None: ...
