"""The numbers in a range, with or without a fraction and an exponent."""

import json
import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from setpoint_engine.model.grammar.json_schema.lark import Lark

_NATURAL, _FRACTION, _EXPONENT = "(0|[1-9][0-9]*)", r"(\.[0-9]+)?", "[eE][-+]?[0-9]+"
# Under a bound, these may stand before an exponent. Each is by the power of ten of its first digit.
_MANTISSAS = {-1: r"0\.[1-9][0-9]*"} | {power: f"[1-9][0-9]{{{power}}}{_FRACTION}" for power in range(3)}
_LARGEST_WITH_MULTIPLES = 2**53


class Bound(NamedTuple):
    value: Decimal
    is_exclusive: bool = False


def numbers(
    lark: Lark, lows: Sequence[Bound], highs: Sequence[Bound], multiples: Sequence[float], *, is_whole: bool
) -> str | None:
    if is_whole:
        lows = [Bound(Decimal(math.floor(value) + 1 if out else math.ceil(value))) for value, out in lows]
        highs = [Bound(Decimal(math.ceil(value) - 1 if out else math.floor(value))) for value, out in highs]
    low = max(lows, default=None)
    high = min(highs, key=lambda each: (each.value, not each.is_exclusive), default=None)
    if low and high and (low.value, low.is_exclusive or high.is_exclusive) > (high.value, False):
        return None
    if low and high and not all(_has_a_multiple(low, high, each) for each in multiples):
        return None
    if low and low == high:  # as for each of an enum's, which may be thousands
        return lark.terminal(_exactly(low.value, is_whole=is_whole))
    if multiples:
        return _multiples(lark, low, high, multiples, is_whole=is_whole)
    if not (low or high or is_whole):
        return lark.terminal(f"/-?{_NATURAL}{_FRACTION}({_EXPONENT})?/")
    signs = []
    if not high or high.value > 0 or high == Bound(Decimal(0)):
        signs.append(_magnitudes(low, high, is_whole=is_whole))
    if not low or low.value < 0:
        least, most = (each and each._replace(value=each.value.copy_negate()) for each in (high, low))
        signs.append(f'"-" {_magnitudes(least, most, is_whole=is_whole)}')
    return lark.terminal(" | ".join(signs))


def _has_a_multiple(low: Bound, high: Bound, of: float) -> bool:
    step = Fraction(repr(of))
    least = Fraction(low.value) / step
    first = (math.floor(least) + 1 if low.is_exclusive else math.ceil(least)) * step
    return first < high.value or (first == high.value and not high.is_exclusive)


def _exactly(value: Decimal, *, is_whole: bool) -> str:
    def plain(magnitude: Decimal) -> str:
        whole, _, fraction = f"{magnitude:f}".partition(".")
        return rf"{whole}\.{digits}0*" if (digits := fraction.rstrip("0")) else rf"{whole}(\.0+)?"

    size, sign = value.copy_abs(), "-" if value < 0 else "" if value else "-?"
    if is_whole:
        return f"/{sign}{size:f}/"
    exponents = [size.adjusted() - power for power in _MANTISSAS] if size else []
    ways = [plain(size), *(f"{plain(size.scaleb(-each))}[eE]{_exponent(each)}" for each in exponents)]
    return f"/{sign}({'|'.join(ways)})/"


def _exponent(value: int) -> str:
    return r"[-+]?0+" if not value else f"-0*{-value}" if value < 0 else rf"\+?0*{value}"


def _multiples(
    lark: Lark, low: Bound | None, high: Bound | None, multiples: Sequence[float], *, is_whole: bool
) -> str:
    """Only llguidance's own translation can count remainders."""
    schema: dict[str, object] = {"type": "integer" if is_whole else "number"}
    for bound, names in ((low, ("minimum", "exclusiveMinimum")), (high, ("maximum", "exclusiveMaximum"))):
        if bound and abs(bound.value) < _LARGEST_WITH_MULTIPLES:
            schema[names[bound.is_exclusive]] = float(bound.value)
    schema |= {
        "allOf": [{"multipleOf": each} for each in multiples],
        "x-guidance": {"whitespace_flexible": False},
    }
    return lark.rule(f"%json {json.dumps(schema)}")


def _magnitudes(least: Bound | None, most: Bound | None, *, is_whole: bool) -> str:
    scientific = f"{_NATURAL}{_FRACTION}|({'|'.join(_MANTISSAS.values())}){_EXPONENT}"
    terms = [f"/{_NATURAL if is_whole else scientific}/"]
    if least and least > Bound(Decimal(0)):
        terms.append(f"~{_up_to(least.value, inclusive=least.is_exclusive, is_whole=is_whole)}")
    if most:
        terms.append(_up_to(most.value, inclusive=not most.is_exclusive, is_whole=is_whole))
    return f"({' & '.join(terms)})"


def _up_to(limit: Decimal, *, inclusive: bool, is_whole: bool) -> str:
    ways = [_plain_up_to(limit, inclusive)]
    for power, mantissa in _MANTISSAS.items() if limit and not is_whole else ():
        exponent = limit.adjusted() - power
        written = _exponent(exponent)
        ways.append(f"/{mantissa}[eE]/ {_exponents_below(exponent)}")
        ways.append(f"(/{mantissa}/ & {_plain_up_to(limit.scaleb(-exponent), inclusive)}) /[eE]{written}/")
    return f"({' | '.join(ways)})"


def _plain_up_to(limit: Decimal, inclusive: bool) -> str:
    whole, _, fraction = f"{limit.copy_abs():f}".partition(".")
    zeros, digits = len(fraction) - len(fraction.lstrip("0")), fraction.strip("0")
    ways = [f"{_naturals_below(whole)}{_FRACTION}"] * (whole != "0")
    if digits:
        smaller = [f"{start}[0-9]*" for start, _ in _smaller_starts(digits)]
        smaller += [digits[:length] for length in range(1, len(digits))]
        ways += [
            rf"{whole}(\.0{{1,{zeros}}})?" if zeros else whole,
            rf"{whole}\.0{{{zeros}}}({'|'.join(smaller)})",
        ]
    if inclusive:
        ways.append(rf"{whole}\.0{{{zeros}}}{digits}0*" if digits else rf"{whole}(\.0+)?")
    return f"/{'|'.join(ways)}/"


def _exponents_below(limit: int) -> str:
    if limit > 0:
        return rf"/-[0-9]+|\+?0*{_naturals_below(str(limit))}/"
    return f"(/-[0-9]+/ & ~/-0*{_naturals_below(str(1 - limit))}/)"


def _naturals_below(digits: str) -> str:
    """It may allow leading zeros, which what it is used with rules out."""
    shorter = [f"[0-9]{{1,{len(digits) - 1}}}"] * (len(digits) > 1)
    return f"({'|'.join(shorter + [f'{start}[0-9]{{{left}}}' for start, left in _smaller_starts(digits)])})"


def _smaller_starts(digits: str) -> Iterator[tuple[str, int]]:
    """Each way to begin that is sure to be smaller, with how many digits are then left."""
    for index, digit in enumerate(digits):
        if digit != "0":
            yield f"{digits[:index]}[0-{int(digit) - 1}]", len(digits) - index - 1
