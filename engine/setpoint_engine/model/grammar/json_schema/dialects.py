"""Reads a schema in any common dialect: JSON Schema's drafts, OpenAPI's, and Python's names for types."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

from setpoint_engine.model.grammar.json_schema.formats import ANY_TEXT, FORMATS

TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_SPELLINGS: dict[str, Collection[str]] = {name: [name] for name in TYPES} | {
    **dict.fromkeys(("number", "float", "double"), ("number", "integer")),
    **dict.fromkeys(("list", "tuple"), ("array",)),
    **{"none": ["null"], "bool": ["boolean"], "int": ["integer"], "str": ["string"], "dict": ["object"]},
    "any": TYPES,
}
_KINDS = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_SIZES = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_SHAPES: dict[str, Any] = {
    **dict.fromkeys(
        ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), int | float
    ),
    **dict.fromkeys(_SIZES, int | float),
    **dict.fromkeys(("enum", "required", "allOf", "anyOf", "oneOf", "prefixItems"), list),
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("items", "additionalProperties", "propertyNames"), dict | bool),
    **dict.fromkeys(("pattern", "format", "$ref"), str),
}
_UNENFORCEABLE = (
    *("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "$dynamicRef", "$recursiveRef"),
)
# Keywords of our own: a boolean's one value, and an enum as it was given.
TRUTH, VALUES = "x-setpoint-truth", "x-setpoint-values"
_ANYTHING: dict[str, Any] = {}
_NOTHING: dict[str, Any] = {"enum": []}
Place = tuple[object, ...]


class SchemaError(ValueError):
    pass


@dataclass(eq=False)
class Node:
    """One schema, in the keywords of draft 2020-12. An `enum` that it keeps has only strings."""

    document: "Document"
    place: Place
    keywords: dict[str, Any]

    def child(self, *steps: Any) -> "Node":
        raw = self.keywords
        for step in steps:
            raw = raw[step]
        return self.document.node(raw, self.place + steps)

    def children(self, keyword: str) -> list["Node"]:
        return [self.child(keyword, index) for index in range(len(self.keywords.get(keyword, ())))]

    def with_parts(self) -> list["Node"]:
        """Itself, and all that `$ref` and `allOf` say must hold too."""
        found = [self]
        for node in found:
            parts = node.children("allOf") + [node.target for _ in node.keywords.keys() & {"$ref"}]
            found += [each for each in dict.fromkeys(parts) if each not in found]
        return found

    @cached_property
    def target(self) -> "Node":
        return self.document.resolved(self.keywords["$ref"], self.place)

    def cannot_enforce(self, why: str) -> None:
        self.document.cannot_enforce(self.place, why)


class Document:
    def __init__(self, root: object, *, is_lenient: bool, knows_all_formats: bool) -> None:
        """A lenient one passes over what can't be enforced. Otherwise that raises SchemaError."""
        self._is_lenient, self._knows_all_formats = is_lenient, knows_all_formats
        self._root = _with_whole_addresses(root, "")
        self._nodes: dict[int, tuple[object, Node]] = {}
        self.root = self.node(self._root, ())

    def node(self, raw: object, place: Place) -> Node:
        if id(raw) not in self._nodes:
            if not isinstance(raw, dict | bool | None):
                self.cannot_enforce(place, "a schema must be an object")
            given = raw if isinstance(raw, dict) else _NOTHING if raw is False else _ANYTHING
            self._nodes[id(raw)] = raw, Node(self, place, self._read(given, place))
        return self._nodes[id(raw)][1]

    def resolved(self, reference: str, place: Place) -> Node:
        base, _, fragment = reference.partition("#")
        steps = [unquote(each).replace("~1", "/").replace("~0", "~") for each in fragment.split("/")]
        # Many a schema points from its root, though a part of it has an $id of its own.
        starts = [self._named.get(steps[0] or base)] if steps[0] or base else []
        for start in [*starts, *[self._root] * (not steps[0] and (not base or base in self._named))]:
            if (raw := _at(start, steps[1:])) is not None:
                return self.node(raw, tuple(steps[1:]))
        self.cannot_enforce(place, f"its $ref, {reference:.100}, leads to nothing in this schema")
        return self.node(True, place)

    def cannot_enforce(self, place: Place, why: str) -> None:
        if not self._is_lenient:
            raise SchemaError(f"at {'.'.join(f'{step!s:.64}' for step in place)}, {why}" if place else why)

    @cached_property
    def _named(self) -> dict[str, Any]:
        names = (
            (each.get(keyword), each) for each in _objects_in(self._root) for keyword in ("$id", "$anchor")
        )
        return {name.strip("#"): each for name, each in names if isinstance(name, str)}

    def _read(self, given: dict[str, Any], place: Place) -> dict[str, Any]:
        keywords = {name: each for name, each in given.items() if each is not None or name == "const"}
        if keywords.pop("nullable", None) is True or keywords.pop("x-nullable", None) is True:
            return {"anyOf": [keywords, {"type": "null"}], "type": TYPES}
        _modernise(keywords)
        for name, why in list(self._faults(keywords)):
            self.cannot_enforce(place, why)
            keywords.pop(name, None)
        keywords["type"] = _types(keywords.get("type", "any"))
        if "enum" not in keywords:
            return keywords
        texts = [each for each in keywords["enum"] if isinstance(each, str)]
        if len(texts) == len(values := keywords["enum"]):
            return keywords | {"type": keywords["type"] & ({"string"} if texts else set())}
        options = [{"enum": texts}, *(_exactly(each) for each in values if not isinstance(each, str))]
        keywords["allOf"] = [*keywords.get("allOf", ()), {"anyOf": options}]
        return {name: each for name, each in keywords.items() if name != "enum"} | {VALUES: values}

    def _faults(self, keywords: dict[str, Any]) -> Iterator[tuple[str, str]]:
        for name, value in keywords.items():
            is_count, shape = name in (*_SIZES, "multipleOf"), _SHAPES.get(name, object)
            is_misshapen = not isinstance(value, shape) or (isinstance(value, bool) and shape == int | float)
            if is_misshapen or (is_count and value < 0):
                yield name, f"its {name} isn't valid"
            elif name in _UNENFORCEABLE or (name == "unevaluatedProperties" and value and value is not True):
                yield (
                    name,
                    f"its {name} can't be enforced; simplify that part, and check the answer afterwards",
                )
        if not (types := _types(keywords.get("type", "any"))):
            yield "type", f"its type, {keywords['type']!s:.40}, isn't one of JSON's"
        elif (
            isinstance(values := keywords.get("enum"), list)
            and values
            and not types & set(map(_type_of, values))
        ):
            yield "type", "nothing in its enum has its type"
        form = keywords.get("format")
        is_unknown = isinstance(form, str) and form not in (*FORMATS, *ANY_TEXT) and "pattern" not in keywords
        if is_unknown and "string" in types and self._knows_all_formats:
            yield "format", f"its format, {form:.40}, can't be enforced; give a pattern, or drop strict"


def _at(raw: Any, steps: list[str]) -> object:
    try:
        for step in steps:
            raw = raw[int(step) if isinstance(raw, list) else step]
    except (LookupError, TypeError, ValueError):
        return None
    return raw


def _with_whole_addresses(value: object, base: str) -> object:
    """An `$id` or a `$ref` is relative to the nearest `$id` around it."""
    if isinstance(value, list):
        return [_with_whole_addresses(each, base) for each in value]
    if not isinstance(value, dict):
        return value
    addresses = {}
    if isinstance(name := value.get("$id"), str) and not name.startswith("#"):
        base = addresses["$id"] = urljoin(base, name.rstrip("#"))
    if isinstance(reference := value.get("$ref"), str):
        addresses["$ref"] = base + reference if reference.startswith("#") else urljoin(base, reference)
    return {
        key: each if key in ("const", "enum") else _with_whole_addresses(each, base)
        for key, each in value.items()
    } | addresses


def _modernise(keywords: dict[str, Any]) -> None:
    if "const" in keywords:
        keywords["enum"] = [keywords.pop("const")]
    if keywords.get("not") in ({}, True):  # zod's `never` and `undefined`
        keywords.clear()
        keywords["enum"] = []
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(keywords.get(exclusive), bool) and keywords.pop(exclusive) and bound in keywords:
            keywords[exclusive] = keywords.pop(bound)
    if isinstance(keywords.get("items"), list):
        keywords["prefixItems"], keywords["items"] = keywords["items"], keywords.get("additionalItems", True)
    if "unevaluatedProperties" in keywords and keywords.keys().isdisjoint(
        ("$ref", "allOf", "anyOf", "oneOf")
    ):
        keywords.setdefault("additionalProperties", keywords.pop("unevaluatedProperties"))
    if keywords.get("properties") == []:  # PHP's empty object
        keywords["properties"] = {}
    if isinstance(keywords.get("required"), bool):  # draft 3's, which the object around it reads
        del keywords["required"]
    if isinstance(listed := keywords.get("properties"), dict) and "required" not in keywords:
        keywords["required"] = [
            k for k, v in listed.items() if isinstance(v, dict) and v.get("required") is True
        ]


def _types(given: object) -> frozenset[str]:
    names = [str(each).lower() for each in (given if isinstance(given, list) else [given])]
    return (
        frozenset().union(*map(_SPELLINGS.__getitem__, names))
        if _SPELLINGS.keys() >= set(names)
        else frozenset()
    )


def _type_of(value: object) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _KINDS.get(type(value), "object")


def _exactly(value: Any) -> dict[str, Any]:
    """As a schema, so that it too may be spelled in any way."""
    if isinstance(value, dict):
        listed = {name: {"const": each} for name, each in value.items()}
        return {
            "type": "object",
            "properties": listed,
            "required": list(value),
            "additionalProperties": False,
        }
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "minItems": len(value), "items": False}
    if isinstance(value, bool | None):
        return {"type": _type_of(value), TRUTH: value}
    return {"type": _KINDS[type(value)], "minimum": value, "maximum": value}


def _objects_in(value: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _objects_in(each)
