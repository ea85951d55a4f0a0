"""The members of an object or an array, in any order.

A rule's parameter has 64 bits. One for each member says that it has been written, and a few count.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from setpoint_engine.model.grammar.json_schema.lark import Lark, repeated

_BITS, MOST_BESIDE_A_COUNT = 64, 48
_COUNT = f"[{MOST_BESIDE_A_COUNT}:{_BITS}]"
_MOST_COUNTED = (1 << _BITS - MOST_BESIDE_A_COUNT) - 1


@dataclass(frozen=True)
class Container:
    kind: Literal["OBJECT", "ARRAY"]
    required: Sequence[str] = ()
    optional: Sequence[str] = ()
    repeatable: Sequence[str] = ()
    least: int = 0  # of the members that aren't required, as is `most`
    most: int | None = None

    @property
    def is_counted(self) -> bool:
        return self.least > 0 or self.most is not None

    def written(self, lark: Lark) -> str | None:
        most = len(self.optional) if self.most is None and not self.repeatable else self.most
        if most is not None and self.least > (most if self.repeatable else min(most, len(self.optional))):
            return None
        opening, closing = f"OPEN_{self.kind}", f"CLOSE_{self.kind}"
        ways = [f"{opening} {closing}"] * (not (self.required or self.least))
        if self.required or (self.optional and most != 0):
            ways.append(f"{opening} {self._members(lark)}")
        elif most != 0 and self.repeatable:
            member = lark.rule(" | ".join(self.repeatable))
            more = repeated(lark.rule(f"COMMA {member}"), max(0, self.least - 1), most and most - 1)
            ways.append(f"{opening} {member} {more} {closing}")
        return lark.rule(" | ".join(ways))

    def _members(self, lark: Lark) -> str:
        """Past its bits, an optional member may come again, and required ones come a group at a time."""
        room = MOST_BESIDE_A_COUNT if self.is_counted else _BITS
        ending = f"CLOSE_{self.kind}"
        if len(self.required) > room:
            open_to_all = replace(self, optional=(), repeatable=[*self.optional, *self.repeatable])
            for start in reversed(range(0, len(self.required), room)):
                group = replace(open_to_all, required=self.required[start : start + room])
                ending = f"COMMA {group._in_any_order(lark, ending)}"
            return ending.removeprefix("COMMA ")
        room -= len(self.required)
        fitted = replace(
            self, optional=self.optional[:room], repeatable=[*self.optional[room:], *self.repeatable]
        )
        return fitted._in_any_order(lark, ending)

    def _in_any_order(self, lark: Lark, ending: str) -> str:
        member, after, counting = lark.new_rule(), lark.new_rule(), lark.new_rule()
        required, tracked = len(self.required), len(self.required) + len(self.optional)
        has_required = f"is_ones([0:{required}])" if required else "true"
        has_room = "true" if self.most is None else f"lt({_COUNT}, {min(self.most, _MOST_COUNTED)})"
        has_enough = f"ge({_COUNT}, {min(self.least, _MOST_COUNTED)})" if self.least else "true"
        has_left = "true" if self.repeatable else f"not(is_ones([0:{max(1, tracked)}]))"
        other = counting if self.is_counted else after
        lark.define(
            f"{member}::_",
            *(
                f"{each} {after}::set_bit({bit}) %if bit_clear({bit})"
                for bit, each in enumerate(self.required)
            ),
            *(
                f"{each} {other}::set_bit({bit}) %if and(bit_clear({bit}), {has_room})"
                for bit, each in enumerate(self.optional, required)
            ),
            *[
                f"{lark.rule(' | '.join(self.repeatable))} {other}::_ %if {has_room}"
                for _ in self.repeatable[:1]
            ],
        )
        # Without a condition, llguidance 1.9 would inline this rule and lose its count.
        lark.define(f"{counting}::_", f"{after}::incr({_COUNT}) %if lt({_COUNT}, {_MOST_COUNTED})")
        lark.define(
            f"{after}::_",
            f"COMMA {member}::_ %if or(not({has_required}), and({has_left}, {has_room}))",
            f"{ending} %if and({has_required}, {has_enough})",
        )
        return f"{member}::0x0"
