"""What a gateway tells its store of one tenant, and what it hears back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Standing:
    """One tenant at one gateway, and the requests that ask to come in."""

    name: str
    limits: Mapping[str, int]  # by the name of each that is set
    open: int
    pending: int  # the tokens that its open requests have been charged so far
    tokens: float  # charged since the last update
    asks: Sequence[int]  # the tokens that each is guessed to need


@dataclass(frozen=True)
class Verdicts:
    tokens: float  # spent of each quota, by all gateways
    requests: float
    refusals: Sequence[tuple[str, float]]  # for each ask: the limit that it met or "", and the wait
