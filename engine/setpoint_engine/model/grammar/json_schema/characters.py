"""Every way in which a JSON string can spell a character: as itself, or by an escape."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

Spans = Sequence[range]  # of code points, in order

EVERY_CHARACTER = range(0x110000)
_BASIC = (range(0xD800), range(0xE000, 0x10000))  # a lone surrogate is no character
_ASTRAL = range(0x10000, 0x110000)
_UNESCAPED = (range(0x20, 0x22), range(0x23, 0x5C), range(0x5D, 0xD800), range(0xE000, 0x110000))
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))


@cache
def spellings(*spans: range) -> str:
    """As a regular expression."""
    own = "".join(f"\\x{{{each[0]:x}}}-\\x{{{each[-1]:x}}}" for each in _within(spans, _UNESCAPED))
    short = "".join(
        f"\\x{ord(letter):x}"
        for meant, letter in _SHORT_ESCAPES.items()
        if any(ord(meant) in span for span in spans)
    )
    ways = [f"[{own}]"] * bool(own) + [rf"\\[{short}]"] * bool(short)
    if basic := _within(spans, _BASIC):
        ways.append(rf"\\u{_hex(basic, 4)}")
    highs_of = defaultdict[str, list[range]](list)
    for block, lows in _in_blocks(_within(spans, [_ASTRAL]), 0x400):
        high = 0xD800 + block - (_ASTRAL.start >> 10)
        highs_of[_hex(_shifted(lows, 0xDC00), 4)].append(range(high, high + 1))
    ways += [rf"\\u{_hex(highs, 4)}\\u{lows}" for lows, highs in highs_of.items()]
    return f"/{'|'.join(ways)}/"


def _hex(spans: Spans, width: int) -> str:
    if sum(map(len, spans)) == 16**width:
        return f"[0-9a-fA-F]{{{width}}}" if width else ""
    digits_before = defaultdict[str, str](str)
    for digit, rest in _in_blocks(spans, 16 ** (width - 1)):
        digits_before[_hex(rest, width - 1)] += f"{digit:x}" + f"{digit:X}" * (digit > 9)
    return f"({'|'.join(f'[{digits}]{rest}' for rest, digits in digits_before.items())})"


def _in_blocks(spans: Spans, size: int) -> Iterator[tuple[int, Spans]]:
    """Each block that they touch, by its number, with their parts counted from its start."""
    blocks = defaultdict[int, list[range]](list)
    for span in spans:
        for block in range(span[0] // size, span[-1] // size + 1):
            blocks[block] += _within(_shifted([span], -block * size), [range(size)])
    return iter(blocks.items())


def _within(spans: Spans, limits: Iterable[range]) -> Spans:
    parts = (range(max(a.start, b.start), min(a.stop, b.stop)) for a in limits for b in spans)
    return list(filter(None, parts))


def _shifted(spans: Spans, by: int) -> Spans:
    return [range(each.start + by, each.stop + by) for each in spans]
