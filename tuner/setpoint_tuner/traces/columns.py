"""Finds the columns that a trace needs, under the names that public traces and logs give them."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from setpoint_tuner.traces.errors import TraceError

SECONDS_IN = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "d": 86400.0}
_SECOND = "(s|secs?|seconds?)"
_UNITS = {
    "s": _SECOND,
    "ms": f"(m|milli){_SECOND}",
    "us": f"(u|\N{GREEK SMALL LETTER MU}|micro){_SECOND}",
    "ns": f"(n|nano){_SECOND}",
    "min": "mins?|minutes?",
    "h": "h|hrs?|hours?",
    "d": "d|days?",
}

_SIZE = "((tokens?|toks)(count|length|len|num)?|length|len|size)"
_UNIT = f"(unix|epoch)?(in)?(?P<unit>utc|{'|'.join(_UNITS.values())})?"
# For each, the surer names come first. A header is matched in lower case, without its punctuation.
_NAMES = {
    "time": (
        f"((request|arrival)?timestamp|arrival(time)?|arrivedat){_UNIT}",
        "((request|req)?(start|send|date|unix|epoch|event)?time(stamp)?|ts|epoch"
        f"|(created|started|received|sent)(at)?){_UNIT}",
        f"(date|offset|start|t){_UNIT}",
    ),
    "prompt": (
        f"(usage|num|n)?(context|input|in|prompt|request|prefill|query){_SIZE}|tokensin",
        "isl|input|prompt",
    ),
    "output": (
        f"(usage|num|n)?(generated|gen|output|out|completion|response|decode|answer){_SIZE}|tokensout",
        "osl|output|completion",
    ),
    "prefix": ("hashids",),
    "cached": ("(usage)?(prompttokensdetails)?cachedtokens",),
    "date": ("date",),  # where the day has a column of its own
    "unit": ("time(stamp)?units?",),
    "span": ("(hash)?blocksize",),
}
_NEEDED = {
    "time": "timestamp or arrival_time",
    "prompt": "prompt_tokens, input_length, ContextTokens or Request tokens",
    "output": "output_tokens, output_length, GeneratedTokens or Response tokens",
}


def find_columns(header: Sequence[str]) -> dict[str, int]:
    """Positions by role, for the roles that are there."""
    columns = dict[str, int]()
    for role in _NAMES:
        found = _matches(header, role)
        if len(found) > 1:
            names = " and ".join(repr(header[index][:40]) for index in found[:3])
            raise TraceError(f"{names} could each be the {role} column; remove or rename all but one")
        if found and found[0] not in columns.values():
            columns[role] = found[0]
    return columns


def count_needed(header: Iterable[str]) -> int:
    return len(_NEEDED.keys() & {role for name in header for role in roles_of(name)})


def require_columns(header: Sequence[str]) -> None:
    for role, examples in _NEEDED.items():
        if role not in find_columns(header):
            seen = ", ".join(name[:40] for name in header[:12] if name)
            raise TraceError(f"it has no {role} column, such as {examples}; its columns are {seen!r}")


def unit_in(text: str) -> str | None:
    """The unit that a time column's name ends in, or that a cell consists of."""
    plain = _plain(text)
    named = next(filter(None, (re.fullmatch(tier, plain) for tier in _NAMES["time"])), None)
    word = (named["unit"] or "") if named else plain
    if word == "s" and re.search("(?i)[a-z]s$", text):  # only a plural
        return None
    return next((unit for unit, spellings in _UNITS.items() if re.fullmatch(spellings, word)), None)


def is_mooncakes(header: Iterable[str]) -> bool:
    """That format counts in milliseconds, and doesn't say so."""
    return {"timestamp", "inputlength", "outputlength"} <= set(map(_plain, header))


@lru_cache(maxsize=4096)
def roles_of(name: str) -> dict[str, int]:
    """Each with how sure the name is of it; 0 is surest."""
    plain = _plain(name)
    return {
        role: rank
        for role, tiers in _NAMES.items()
        for rank, tier in reversed(list(enumerate(tiers)))
        if re.fullmatch(tier, plain)
    }


def _matches(header: Sequence[str], role: str) -> list[int]:
    ranks = {index: roles_of(name)[role] for index, name in enumerate(header) if role in roles_of(name)}
    return [index for index, rank in ranks.items() if rank == min(ranks.values())]


def _plain(name: str) -> str:
    return re.sub("[^a-z0-9\N{GREEK SMALL LETTER MU}]", "", name[:200].lower())
