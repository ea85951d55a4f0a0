"""Rewrites what pydantic and zod put in a JSON schema, and llguidance lacks, into what it has.

A rewrite may rule out answers that the schema allows, and never allows one that it rules out.
"""

import re
from collections.abc import Iterator
from copy import deepcopy
from itertools import combinations, product, takewhile
from typing import Any

Schema = dict[str, Any]
Path = tuple[str, ...]

_NAMED_CHILDREN = ("$defs", "definitions", "properties", "patternProperties")
_PARTS = ("allOf", "anyOf", "oneOf")
_OTHER_CHILDREN = ("items", "prefixItems", "additionalItems", "additionalProperties", *_PARTS)
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment"}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_UUID_VERSIONS = {f"uuid{version}": _UUID % version for version in range(1, 9)}
_DAYS = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_KEY_FORMATS = _UUID_VERSIONS | {"uuid": _UUID % "[1-8]", "date": f"^[12][0-9]{{3}}-({_DAYS})$"}
_WORD = "[A-Za-z0-9]+"
# The look-aheads that those libraries write, known by how they begin, and a plain pattern for each.
_DECIMAL = "^(?!^[-+.]*$)"
_PLAIN_PATTERNS = {
    r"^(?!\.)(?!.*\.\.)": rf"^{_WORD}([._+-]{_WORD})*@({_WORD}(-{_WORD})*\.)+[A-Za-z]{{2,}}$",
    r"^P(?:(\d+W)|(?!.*W)": r"^P[0-9YMWDTHS]+$",  # beside the format `duration`
    r"^(?=.{1,253}\.?$)": r"^.{1,253}$",  # beside the format `hostname`
}
_MOST_DIGITS, _MOST_SET_MEMBERS = 40, 8


def narrow(root: Schema, *, strict: bool) -> None:
    """In place. `strict` also keeps each object that lists its keys to those."""
    for _, node in list(walk(root)):
        _narrow_text(node)
        _narrow_keys(node, root)
        _narrow_union(node, root)
        _narrow_set(node, root)
        if node.keys() & {"$ref", *_PARTS}:
            node.pop("discriminator", None)  # only a note, but llguidance can't recurse beside it
        if node.get("not") in ({}, True):  # zod's `never` and `undefined`
            node.clear()
            node["allOf"] = [False]
    if strict:
        _close(root, deepcopy(root))


def walk(node: object, path: Path = ()) -> Iterator[tuple[Path, Schema]]:
    """Each schema after those inside it."""
    if isinstance(node, dict):
        for steps, child in _children(node):
            yield from walk(child, path + steps)
        yield path, node


def _children(node: Schema) -> Iterator[tuple[Path, Any]]:
    for keyword, value in list(node.items()):
        if keyword in _NAMED_CHILDREN and isinstance(value, dict):
            yield from (((keyword, name), child) for name, child in value.items())
        elif keyword in _OTHER_CHILDREN and isinstance(value, list):
            yield from (((keyword, str(index)), child) for index, child in enumerate(value))
        elif keyword in _OTHER_CHILDREN:
            yield (keyword,), value


def _resolved(node: Any, root: Schema) -> Schema:
    """What a local `$ref` stands for. Anything else is left for llguidance to judge."""
    if not isinstance(node, dict):
        return {}
    if not str(reference := node.get("$ref")).startswith("#"):
        return node
    target: Any = root
    for step in str(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list) and key.isdecimal() and int(key) < len(target):
            target = target[int(key)]
        elif isinstance(target, dict) and key in target:
            target = target[key]
        else:
            return node
    return _resolved(target, root)


def _whole(node: Any, root: Schema) -> Schema:
    """As `_resolved`, unless keywords beside the `$ref` would be lost."""
    is_bare = isinstance(node, dict) and node.keys() <= {"$ref", *_ANNOTATIONS}
    return _resolved(node, root) if is_bare else node if isinstance(node, dict) else {}


def _values(node: Any, root: Schema) -> list[Any] | None:
    """All that a schema allows, if it lists them."""
    node = _whole(node, root)
    if node.keys() - {"const", "enum", "anyOf", "type", *_ANNOTATIONS}:
        return None
    if "const" in node or "enum" in node:
        return [node["const"]] if "const" in node else list(node["enum"])
    options = [_values(option, root) for option in node.get("anyOf", ())]
    return [value for each in options for value in each or ()] if options and all(options) else None


def _narrow_text(node: Schema) -> None:
    if isinstance(name := node.get("format"), str) and name not in _FORMATS:
        del node["format"]  # to JSON Schema, a format is only a note
        if name in _UUID_VERSIONS:
            node.setdefault("pattern", _UUID_VERSIONS[name])
    if isinstance(pattern := node.get("pattern"), str):
        plain = (each for start, each in _PLAIN_PATTERNS.items() if pattern.startswith(start))
        node["pattern"] = _plain_decimal(pattern) if pattern.startswith(_DECIMAL) else next(plain, pattern)


def _plain_decimal(pattern: str) -> str:
    """Finds by trial how many digits the pattern allows on each side of the point."""

    def fits(whole: int, places: int) -> bool:
        return bool(re.fullmatch(pattern, ("9" * whole or "0") + "." * bool(places) + "9" * places))

    counts = range(1, _MOST_DIGITS + 1)
    places = len(list(takewhile(lambda count: fits(0, count), counts)))
    # With only a limit on all the digits, the two sides share it.
    if fits(1, 0) and not fits(1, places):
        places //= 2
    whole = len(list(takewhile(lambda count: fits(count, places), counts)))
    if not all(fits(*shape) for shape in product(range(whole + 1), range(places + 1))):
        return pattern
    before = f"(0|[1-9][0-9]{{0,{whole - 1}}})" if whole else "0"
    return f"^-?{before}(\\.[0-9]{{1,{places}}})?$" if places else f"^-?{before}$"


def _narrow_keys(node: Schema, root: Schema) -> None:
    """`propertyNames`, which is how a dict or a record says what its keys are."""
    if "propertyNames" not in node or node["propertyNames"] is False:
        return
    names, value = _whole(node["propertyNames"], root), node.get("additionalProperties", True)
    rules = {key: each for key, each in names.items() if key not in _ANNOTATIONS}
    listed = node.get("properties", {})
    if rules in ({}, {"type": "string"}):
        del node["propertyNames"]
        return
    if "patternProperties" in node:
        return
    if (allowed := _values(names, root)) is not None:
        node["properties"] = {str(name): listed.get(str(name), value) for name in allowed}
    elif not listed and (pattern := _key_pattern(rules)):
        node["patternProperties"] = {pattern: value}
    else:
        return
    del node["propertyNames"]
    node["additionalProperties"] = False


def _key_pattern(rules: Schema) -> str | None:
    kind, keywords = rules.get("type", "string"), rules.keys() - {"type"}
    if kind in ("integer", "number") and keywords <= {"minimum", "maximum"}:
        fits = rules.get("minimum", 0) <= 0 and rules.get("maximum", 10**9) >= 10**9
        return "^(0|[1-9][0-9]{0,8})$" if fits else None
    if kind != "string":
        return None
    if keywords <= {"minLength", "maxLength"}:
        return f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    if keywords <= {"pattern", "format"}:
        return rules.get("pattern") or _KEY_FORMATS.get(rules.get("format", ""))
    return None


def _narrow_union(node: Schema, root: Schema) -> None:
    """Once its tag is required, no answer fits two members of a tagged union, so `anyOf` says the same."""
    if "anyOf" in node or not isinstance(node.get("oneOf"), list):
        return
    groups = [_members(option, root) for option in node["oneOf"]]
    if not groups or not all(groups):
        return
    for tag in groups[0][0].get("properties", ()):
        listed = [[_values(each.get("properties", {}).get(tag), root) for each in group] for group in groups]
        tags = [{repr(value) for values in group for value in values or ()} for group in listed]
        if all(map(all, listed)) and len(set().union(*tags)) == sum(map(len, tags)):
            for member in (each for group in groups for each in group):
                member["required"] = list(dict.fromkeys([tag, *member.get("required", ())]))
                member.setdefault("type", "object")
            node["anyOf"] = node.pop("oneOf")
            return


def _members(option: Any, root: Schema) -> list[Schema]:
    option = _resolved(option, root)
    if nested := option.get("oneOf") or option.get("anyOf"):
        return [member for each in nested for member in _members(each, root)]
    return [option]


def _narrow_set(node: Schema, root: Schema) -> None:
    """A grammar can't remember what it wrote, but it can list the subsets of a few values."""
    if "uniqueItems" not in node:
        return
    if node["uniqueItems"] and node.get("maxItems", 2) > 1:
        values = _values(node.get("items"), root)
        if not values or len(values) > _MOST_SET_MEMBERS or node.keys() & {"enum", "prefixItems"}:
            return
        values = [value for index, value in enumerate(values) if value not in values[:index]]
        subsets = [list(each) for size in range(len(values) + 1) for each in combinations(values, size)]
        node["enum"] = [*subsets, None]  # `type` rules null out, unless it allows it
    del node["uniqueItems"]


def _close(node: Any, original: Schema, *, is_part: bool = False) -> None:
    """Parts that describe one object together are closed together, or each would forbid the others' keys."""
    if not isinstance(node, dict):
        return
    has_parts = bool(node.keys() & {"$ref", *_PARTS})
    is_joint = is_part or len(node.get("allOf", ())) > 1 or ("properties" in node and has_parts)
    if is_joint and (target := _resolved(node, original)) is not node:
        # A copy, because the definition itself is closed for its other uses.
        del node["$ref"]
        node["allOf"] = [*node.get("allOf", ()), deepcopy(target)]
    for (keyword, *_), child in _children(node):
        _close(child, original, is_part=is_joint and keyword in _PARTS)
    parts = list(_with_parts(node)) if is_joint else [node]
    is_decided = any(part.get("additionalProperties", False) is not False for part in parts)
    if not is_part and not is_decided and "additionalProperties" not in node:
        listed = [name for part in parts for name in part.get("properties", ())]
        if listed and not any("patternProperties" in part for part in parts if part is not node):
            listed += [name for part in parts for name in part.get("required", ())]
            node["properties"] = dict.fromkeys(listed, True) | node.get("properties", {})
            node["additionalProperties"] = False


def _with_parts(node: Any) -> Iterator[Schema]:
    if isinstance(node, dict):
        yield node
        for keyword in _PARTS:
            for part in node.get(keyword, ()):
                yield from _with_parts(part)
