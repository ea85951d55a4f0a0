"""Finds the columns that a trace needs, under the names that public traces and logs give them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from setpoint_tuner.traces.errors import TraceError

SECONDS_IN = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_SPELLED_UNITS = {"sec": "s", "secs": "s", "seconds": "s", "millis": "ms", "milliseconds": "ms"}
_SPELLED_UNITS |= {"micros": "us", "microseconds": "us", "nanos": "ns", "nanoseconds": "ns"}

_SIZE = "((tokens?|toks)(count|length|len|num)?|length|len|size)"
# For each, the surer names come first. A header is matched in lower case, without its punctuation.
_NAMES = {
    "time": (
        "(request|arrival)?timestamp|arrival(time)?|arrivedat",
        "(request|req)?(start|send|date|unix|epoch|event)?time(stamp)?|ts|epoch|(created|started|received|sent)(at)?",
        "date|offset|start|t",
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
}
_EXAMPLES = {
    "time": "timestamp or arrival_time",
    "prompt": "prompt_tokens, input_length, ContextTokens or Request tokens",
    "output": "output_tokens, output_length, GeneratedTokens or Response tokens",
}


@dataclass(frozen=True)
class Columns:
    """By position in the header."""

    time: int
    prompt: int
    output: int
    prefix: int | None
    cached: int | None
    date: int | None  # where the day has a column of its own
    time_unit: str | None  # if the header tells
    is_mooncake: bool  # that format counts in milliseconds, and doesn't say so


def count_needed(header: Sequence[str]) -> int:
    return sum(bool(_matches(header, role)) for role in _EXAMPLES)


def find_columns(header: Sequence[str]) -> Columns:
    def find(role: str) -> int | None:
        found = _matches(header, role)
        if len(found) > 1:
            names = " and ".join(repr(header[index][:40]) for index in found[:3])
            raise TraceError(f"{names} could each be the {role} column; remove or rename all but one")
        return found[0] if found else None

    def need(role: str) -> int:
        if (index := find(role)) is None:
            seen = ", ".join(name[:40] for name in header[:12] if name)
            raise TraceError(f"it has no {role} column, such as {_EXAMPLES[role]}; its columns are {seen!r}")
        return index

    time, prompt, output = map(need, _EXAMPLES)
    plain = [_split_unit(name)[0] for name in header]
    is_mooncake = (plain[time], plain[prompt], plain[output]) == ("timestamp", "inputlength", "outputlength")
    unit = _split_unit(header[time])[1]
    date = plain.index("date") if "date" in plain and plain[time] != "date" else None
    return Columns(time, prompt, output, find("prefix"), find("cached"), date, unit, is_mooncake)


def unit_named(text: str) -> str | None:
    return _split_unit(f"time {text}")[1]


def _matches(header: Sequence[str], role: str) -> list[int]:
    plain = [_split_unit(name)[0] for name in header]
    tiers = ([index for index, name in enumerate(plain) if re.fullmatch(tier, name)] for tier in _NAMES[role])
    return next(filter(None, tiers), [])


def _split_unit(name: str) -> tuple[str, str | None]:
    words = re.findall("[a-z0-9]+", re.sub("(?<=[a-z])(?=[A-Z][a-z]+$)", " ", name[:200]).lower())
    unit = _SPELLED_UNITS.get(words[-1], words[-1]) if len(words) > 1 else None
    if unit in SECONDS_IN or unit == "utc":
        return "".join(words[:-1]), None if unit == "utc" else unit
    return "".join(words), None
