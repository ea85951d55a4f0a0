"""Durations and quantities, as Kubernetes spells them."""

import re
from typing import Annotated

from pydantic import PlainValidator, WithJsonSchema

_NUMBER = r"[0-9]+(?:\.[0-9]+)?"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = rf"({_NUMBER})({'|'.join(_SECONDS)})"
_SCALES = {"m": 0.001} | {unit: 1000**power for power, unit in enumerate("kMGTP", 1)}
_SCALES |= {f"{unit}i": 1024**power for power, unit in enumerate("KMGTP", 1)}
_QUANTITY = rf"^({_NUMBER}(?:[eE][0-9]{{1,2}})?)({'|'.join(_SCALES)})?$"
_LONGEST = 32


def seconds(duration: str) -> float:
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION_PART, duration))


def amount(quantity: str | float) -> float:
    match = re.fullmatch(_QUANTITY, str(quantity))
    if not match or len(str(quantity)) > _LONGEST:
        raise ValueError("must be a quantity such as 4Gi or 512Mi of memory, or 2 or 500m CPUs")
    return float(match[1]) * _SCALES.get(match[2], 1)


def _duration(value: object) -> str:
    is_short_text = isinstance(value, str) and len(value) <= _LONGEST
    if not (is_short_text and re.fullmatch(f"({_DURATION_PART})+", str(value)) and seconds(str(value))):
        raise ValueError("must be a duration above zero in ms, s, m or h, such as 150ms, 2.5s or 1m30s")
    return str(value)


def _quantity(value: object) -> str | int:
    amount(str(value))
    return value if isinstance(value, int) else str(value)


Duration = Annotated[
    str,
    PlainValidator(_duration),
    WithJsonSchema(
        {
            "type": "string",
            "maxLength": _LONGEST,
            "x-kubernetes-validations": [
                {
                    "rule": f"self.matches(r'^({_DURATION_PART})+$') && duration(self) > duration('0s')",
                    "message": "must be a duration above zero in ms, s, m or h, such as 150ms, 2.5s or 1m30s",
                }
            ],
        }
    ),
]
Quantity = Annotated[
    str | int,
    PlainValidator(_quantity),
    WithJsonSchema(
        {"x-kubernetes-int-or-string": True, "pattern": _QUANTITY, "maxLength": _LONGEST, "minimum": 0}
    ),
]
