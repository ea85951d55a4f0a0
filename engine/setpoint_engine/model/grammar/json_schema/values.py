"""The grammar of the values that fit several schemas at once, as `$ref`, `allOf` and `anyOf` bring about."""

import json
from collections.abc import Hashable, Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import combinations, zip_longest
from typing import Any, NamedTuple

import regex

from setpoint_engine.model.grammar.json_schema.characters import EVERY_CHARACTER, spellings
from setpoint_engine.model.grammar.json_schema.containers import MOST_BESIDE_A_COUNT, Container
from setpoint_engine.model.grammar.json_schema.dialects import TRUTH, TYPES, VALUES, Document, Node
from setpoint_engine.model.grammar.json_schema.formats import FORMATS
from setpoint_engine.model.grammar.json_schema.lark import Lark, repeated
from setpoint_engine.model.grammar.json_schema.numbers import Bound, numbers
from setpoint_engine.model.grammar.json_schema.patterns import PatternError, matching

_LONGEST = 1 << 20  # no answer gets to a length past this, and zod writes 2 ** 53
_NUMERALS = {"type": "string", "pattern": r"^-?(0|[1-9]\d*)$"}
_UNIQUE = f"uniqueItems can be enforced only over an enum of up to {MOST_BESIDE_A_COUNT}; use a plain list"
_OVERLAP = "its oneOf has members that may overlap; use anyOf, or give each member a tag with const"


class _Union(NamedTuple):
    node: Node
    keyword: str


class _Joint:
    """Schemas that all hold."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = list(dict.fromkeys(part for node in nodes for part in node.with_parts()))

    def having(self, keyword: str) -> list[Node]:
        return [node for node in self.nodes if keyword in node.keywords]

    def each(self, keyword: str) -> list[Any]:
        return [node.keywords[keyword] for node in self.having(keyword)]

    def children(self, keyword: str) -> list[Node]:
        return [node.child(keyword) for node in self.having(keyword)]

    def sizes(self, of: str) -> tuple[int, int | None]:
        most = int(min(self.each(f"max{of}"), default=_LONGEST))
        return int(min(max(self.each(f"min{of}"), default=0), _LONGEST)), most if most < _LONGEST else None

    @property
    def types(self) -> frozenset[str]:
        return TYPES.intersection(*self.each("type"))

    @property
    def listed(self) -> list[Any] | None:
        """Its first enum."""
        return next(iter(self.each("enum") + self.each(VALUES)), None)


class Values:
    def __init__(self, lark: Lark, document: Document, *, closes_objects: bool) -> None:
        """If it `closes_objects`, one that lists its keys, and says nothing of others, has no others."""
        self._lark, self._document, self._closes_objects = lark, document, closes_objects
        self._symbols: dict[object, str | None] = {}
        self._character = lark.terminal(spellings(EVERY_CHARACTER))

    def of(self, nodes: Iterable[Node], decided: frozenset[_Union] = frozenset()) -> str | None:
        """`decided` are the unions of which one member is already among the nodes."""
        joint = _Joint(nodes)
        if not joint.types:
            return None
        if (key := (frozenset(joint.nodes), decided)) not in self._symbols:
            own_name = self._symbols[key] = self._lark.new_rule()  # for where it refers to itself
            symbol = self._symbols[key] = self._lark.either(self._alternatives(joint, decided))
            self._lark.define(own_name, symbol or self._lark.terminal('"a" & "b"'))
        return self._symbols[key]

    def _alternatives(self, joint: _Joint, decided: frozenset[_Union]) -> Iterator[str | None]:
        unions = (_Union(node, keyword) for keyword in ("anyOf", "oneOf") for node in joint.having(keyword))
        if union := next((each for each in unions if each not in decided), None):
            decided |= {union}
            tag = self._telling_apart(joint, union, decided) if union.keyword == "oneOf" else []
            yield from (
                self.of([*joint.nodes, *tag, each], decided) for each in union.node.children(union.keyword)
            )
            return
        types, truths = joint.types, {True, False}.intersection(*({each} for each in joint.each(TRUTH)))
        constants = [None] * ("null" in types) + sorted(truths) * ("boolean" in types)
        yield from (self._lark.terminal(json.dumps(json.dumps(each))) for each in constants)
        writers = {
            "integer": self._number,
            "string": self._string,
            "array": self._array,
            "object": self._object,
        }
        yield from (write(joint) for name, write in writers.items() if name in types)

    def _telling_apart(self, joint: _Joint, union: _Union, decided: frozenset[_Union]) -> list[Node]:
        """What makes a `oneOf` the same as an `anyOf`: nothing, or that its members' tag is required."""
        options = union.node.children(union.keyword)
        if _differ_plainly(options):  # spares trying each pair
            return []
        trial = _WithoutOneOf(Lark(), self._document, closes_objects=self._closes_objects)
        tags = (
            self._node({"type": "object", "required": [name]}, union.node)
            for name in dict.fromkeys(_tags_of(options[:1]))
        )
        for more in ([], *([each] for each in tags)):
            if not any(trial.of([*joint.nodes, *more, *pair], decided) for pair in combinations(options, 2)):
                return more
        union.node.cannot_enforce(_OVERLAP)
        return []

    def _number(self, joint: _Joint) -> str | None:
        lows, highs = (
            [Bound(Decimal(repr(each)), name != own) for name in (own, other) for each in joint.each(name)]
            for own, other in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"))
        )
        multiples = list(filter(None, joint.each("multipleOf")))
        return numbers(self._lark, lows, highs, multiples, is_whole="number" not in joint.types)

    def _string(self, joint: _Joint) -> str | None:
        lark, (least, most) = self._lark, joint.sizes("Length")
        terms = [self._matching(node.keywords["pattern"], node) for node in joint.having("pattern")]
        terms += [matching(lark, FORMATS[name]) for name in joint.each("format") if name in FORMATS]
        if enums := joint.each("enum"):
            common = set(enums[0]).intersection(*enums[1:])
            fitting = [
                each for each in enums[0] if each in common and least <= len(each) <= (most or len(each))
            ]
            if not (texts := lark.either(map(self._text, fitting))):
                return None
            terms.append(texts)
        elif least > (least if most is None else most):
            return None
        if not terms or (not enums and (least or most is not None)):
            terms.append(lark.terminal(repeated(self._character, least, most) or '""'))
        return self._quoted(lark.both(terms))

    def _array(self, joint: _Joint) -> str | None:
        lark, (least, most) = self._lark, joint.sizes("Items")
        rest, firsts = joint.children("items"), []
        prefixes = [node.children("prefixItems") for node in joint.nodes]
        for place in zip_longest(*prefixes):
            later = (node for node, own in zip(joint.nodes, place, strict=True) if not own)
            firsts.append(
                self.of([*filter(None, place), *(n.child("items") for n in later if "items" in n.keywords)])
            )
        if any(joint.each("uniqueItems")) and most not in (0, 1):
            values = _Joint(rest).listed or ([True, False] if _Joint(rest).types == {"boolean"} else None)
            if values and len(values) <= MOST_BESIDE_A_COUNT and not firsts:
                members = (self.of([*rest, self._node({"const": each}, joint.nodes[0])]) for each in values)
                distinct = list(dict.fromkeys(filter(None, members)))
                return Container("ARRAY", optional=distinct, least=least, most=most).written(lark)
            joint.having("uniqueItems")[0].cannot_enforce(_UNIQUE)
        other = self.of(rest)
        if not firsts:
            return Container("ARRAY", repeatable=[other] if other else [], least=least, most=most).written(
                lark
            )
        return _tuple(lark, firsts[:most], other, least, most)

    def _object(self, joint: _Joint) -> str | None:
        required = dict.fromkeys(str(name) for names in joint.each("required") for name in names)
        listed = dict.fromkeys(name for names in joint.each("properties") for name in names)
        for node in joint.having("anyOf"):  # its members may add to what it lists, several at once
            parts = _Joint(node.children("anyOf") if "properties" in node.keywords else ())
            listed |= dict.fromkeys(name for names in parts.each("properties") for name in names)
        is_open = any(map(joint.having, ("additionalProperties", "patternProperties", "propertyNames")))
        is_closed = not is_open and (
            (self._closes_objects and bool(listed)) or False in joint.each("unevaluatedProperties")
        )
        if False in joint.each("unevaluatedProperties") and joint.having("patternProperties"):
            joint.nodes[0].cannot_enforce(
                "its unevaluatedProperties can't be enforced beside patternProperties"
            )
        if (names := _Joint(joint.children("propertyNames")).listed) is not None:
            listed, is_closed = dict.fromkeys(map(str, names)), True
        members = {name: self._member(joint, name) for name in listed | required}
        if not all(map(members.get, required)):
            return None
        least, most = joint.sizes("Properties")
        container = Container(
            "OBJECT",
            required=[member for name, member in members.items() if member and name in required],
            optional=[member for name, member in members.items() if member and name not in required],
            repeatable=[] if is_closed else list(self._other_members(joint, list(members))),
            least=max(0, least - len(required)),
            most=most if most is None else most - len(required),
        )
        if container.is_counted and len(members) > MOST_BESIDE_A_COUNT:
            joint.nodes[0].cannot_enforce(
                f"its keys can be counted only where it lists up to {MOST_BESIDE_A_COUNT}"
            )
        return container.written(self._lark)

    def _member(self, joint: _Joint, name: str) -> str | None:
        schemas = []
        for node in joint.nodes:
            own = [node.child("properties", name)] if name in node.keywords.get("properties", ()) else []
            patterns = (each for each in node.keywords.get("patternProperties", ()) if _is_found(each, name))
            schemas += own + [node.child("patternProperties", each) for each in patterns] or _additional(node)
        value = self.of(schemas)
        return value and f"{self._quoted(self._text(name))} COLON {value}"

    def _other_members(self, joint: _Joint, listed: Sequence[str]) -> Iterator[str]:
        """One kind for the keys that match no pattern, one for each pattern, and one for each two."""
        lark = self._lark
        patterns = {
            (node, each): self._quoted(self._matching(each, node))
            for node in joint.having("patternProperties")
            for each in node.keywords["patternProperties"]
        }
        names = joint.children("propertyNames")
        if "string" not in _Joint(names).types and "integer" in _Joint(names).types:
            names = [self._node(_NUMERALS, names[0])]
        key = self.of([*names, self._node({"type": "string"}, self._document.root)])
        taken = lark.either(self._quoted(self._text(name)) for name in listed)
        for matched in (each for size in range(3) for each in combinations(patterns, size)):
            schemas = [node.child("patternProperties", each) for node, each in matched]
            schemas += [
                each for node in joint.nodes if node not in dict(matched) for each in _additional(node)
            ]
            terms = ["~" * (each not in matched) + terminal for each, terminal in patterns.items()]
            if key and (value := self.of(schemas)):
                yield f"{lark.both([key, *terms, *[f'~{taken}'] * bool(taken)])} COLON {value}"

    def _matching(self, pattern: str, node: Node) -> str:
        try:
            return matching(self._lark, pattern)
        except PatternError as error:
            node.cannot_enforce(f"{error}; write it without, or check it afterwards")
            return matching(self._lark, "")

    def _text(self, text: str) -> str:
        letters = (self._lark.terminal(spellings(range(ord(each), ord(each) + 1))) for each in text)
        return self._lark.terminal(" ".join(letters) or '""')

    def _quoted(self, inside: str) -> str:
        return self._lark.terminal(rf'"\"" {inside} "\""')

    def _node(self, raw: dict[str, Any], beside: Node) -> Node:
        return self._document.node(raw, beside.place)


class _WithoutOneOf(Values):
    """It takes `oneOf` for `anyOf`, and so allows more. What it finds that nothing fits, nothing does."""

    def _telling_apart(self, joint: _Joint, union: _Union, decided: frozenset[_Union]) -> list[Node]:
        return []


def _tuple(
    lark: Lark, firsts: list[str | None], other: str | None, least: int, most: int | None
) -> str | None:
    items = [each for each in firsts[: [*firsts, None].index(None)] if each]
    room = 0 if len(items) < len(firsts) or not other else most and most - len(items)
    if room is not None and least > len(items) + room:
        return None
    rest = repeated(lark.rule(f"COMMA {other}"), max(0, least - len(items)), room) if other else ""
    for index, item in reversed(list(enumerate(items))):
        rest = lark.rule(f"{'COMMA' * bool(index)} {item} {rest}") + "?" * (index >= least)
    return lark.rule(f"OPEN_ARRAY {rest} CLOSE_ARRAY")


def _additional(node: Node) -> list[Node]:
    return [node.child("additionalProperties")] if "additionalProperties" in node.keywords else []


def _differ_plainly(options: Sequence[Node]) -> bool:
    """In their own listed values, or as objects in those of a tag that each requires."""

    def tag_of(option: _Joint, name: str) -> _Joint:
        is_sure = option.types == {"object"} and any(name in each for each in option.each("required"))
        listing = (each for each in option.nodes if is_sure and name in each.keywords.get("properties", ()))
        return _Joint(each.child("properties", name) for each in listing)

    def are_apart(joints: Iterable[_Joint]) -> bool:
        lists = [each.listed for each in joints]
        values = [value for each in lists for value in each or ()]
        return (
            all(lists)
            and all(isinstance(each, Hashable) for each in values)
            and len(set(values)) == len(values)
        )

    joints = [_Joint([each]) for each in options]
    return are_apart(joints) or any(
        are_apart(tag_of(each, name) for each in joints) for name in _tags_of(options[:1])
    )


def _tags_of(options: Sequence[Node], depth: int = 3) -> Iterator[str]:
    """The properties that have a `const` or an `enum`."""
    for node in _Joint(options).nodes:
        listed = node.keywords.get("properties", ())
        yield from (name for name in listed if _Joint([node.child("properties", name)]).listed)
        yield from _tags_of(node.children("oneOf") + node.children("anyOf"), depth - 1) if depth else ()


def _is_found(pattern: str, name: str) -> bool:
    try:
        return bool(regex.search(pattern, name))
    except regex.error:
        return False
