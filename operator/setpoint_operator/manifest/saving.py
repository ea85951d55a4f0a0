"""Writes fields into a manifest. It splices text, since any YAML writer would lay the rest out anew."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import yaml

from setpoint_operator.manifest import LISTS, Document, ManifestError, objects_of, parse_spec
from setpoint_operator.manifest.documents import ALIAS, layout_of
from setpoint_operator.spec import Spec
from setpoint_operator.spec.alternatives import laid_over
from setpoint_operator.spec.names import KIND

_NOT_UTF8, _BYTE_ORDER_MARK = re.compile("[\udc80-\udcff]"), "\ufeff"


def written_specs(objects: list[Document]) -> dict[str, Document]:
    """By name, as they are written: a Kustomize patch has only part of one."""
    try:
        named = [
            (each["metadata"]["name"], dict(each.get("spec", {})))
            for each in objects
            if each.get("kind") == KIND
        ]
        specs = dict(named)
    except (LookupError, TypeError, ValueError):
        raise ManifestError(f"each {KIND} must have a metadata.name, and a spec that is a mapping") from None
    if not specs:
        raise ManifestError(f"no document has `kind: {KIND}`")
    if len(specs) < len(named):
        raise ManifestError(f"two of its {KIND}s have the same name")
    return specs


def as_applied(written: Document, running: Document, *, is_patch: bool) -> Spec:
    """What a patch leaves out is as it runs. One with no model can only be a patch."""
    return parse_spec(laid_over(running, written) if is_patch or "model" not in written else written)


def with_patch(content: bytes, name: str, patch: Document) -> bytes:
    """`patch` is of the spec. Raises ManifestError, rather than change anything else."""
    objects = objects_of(content)
    spec = laid_over(written_specs(objects)[name], patch)
    wanted = [each | {"spec": spec} if _is_named(each, name) else each for each in objects]
    encoding = json.detect_encoding(content)
    # Files that were joined have a mark inside.
    files = content.decode(encoding, "surrogateescape").split(_BYTE_ORDER_MARK)
    # A section of its own takes the place of one that `<<` brings, so it may need all of that one's fields.
    for fields, at_start in product((patch, {key: spec[key] for key in patch}), (False, True)):
        with suppress(yaml.YAMLError, ManifestError):
            text = _BYTE_ORDER_MARK.join(
                _with_fields(each, name, fields, at_start=at_start) for each in files
            )
            if objects_of(edited := text.encode(encoding, "surrogateescape")) == wanted:
                return edited
    raise ManifestError(
        "the knobs can't be written without changing something else, as when an anchor shares them; "
        "merge the patch from `setpoint status` by hand"
    )


def _is_named(document: Document, name: str) -> bool:
    return document.get("kind") == KIND and document["metadata"]["name"] == name


def _with_fields(text: str, name: str, fields: Document, *, at_start: bool) -> str:
    """A new key goes last, or `at_start` where a line after the last would change a block of text."""
    for path, value in leaves(fields):
        if node := next(_resources(text, name), None):
            text = _with_value(text, node, ["spec", *path], json.dumps(value), at_start=at_start)
    return text


def leaves(fields: Document) -> Iterator[tuple[list[str], object]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from (([key, *path], leaf) for path, leaf in leaves(value))
        else:
            yield [key], value


def _resources(text: str, name: str) -> Iterator[yaml.MappingNode]:
    """By their values, which aliases may give. A List holds several."""
    readable = _NOT_UTF8.sub(" ", text)
    nodes = [each for document in layout_of(readable) for each in _items(document)]
    mappings = [each for each in nodes if isinstance(each, yaml.MappingNode)]
    return (
        node
        for node, each in zip(mappings, objects_of(readable.encode()), strict=False)
        if _is_named(each, name)
    )


def _items(document: yaml.Node) -> list[yaml.Node]:
    fields = _fields(document)
    is_list = (
        isinstance(fields.get("items"), yaml.SequenceNode)
        and getattr(fields.get("kind"), "value", "") in LISTS
    )
    return fields["items"].value if is_list else [document]


def _fields(node: yaml.Node) -> dict[str, Any]:
    return {key.value: value for key, value in node.value} if isinstance(node, yaml.MappingNode) else {}


def _with_value(text: str, mapping: yaml.MappingNode, path: list[str], value: str, *, at_start: bool) -> str:
    name, *rest = path
    if isinstance(node := _fields(mapping).get(name), yaml.MappingNode) and rest:
        return _with_value(text, node, rest, value, at_start=at_start)
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:  # its items may be level with its key
        start, end = int(node.start_mark.index), _end_of_line(text, _last_value(node).end_mark.index)
        return f"{text[:start]}  {_in_braces(rest, value)}{text[end:]}"
    if node is not None:  # a value, an alias, or nothing
        start, end = int(node.start_mark.index), int(node.end_mark.index)
        if node.tag == ALIAS and rest:
            return f"{text[:start]}{{<<: {text[start:end]} , {_in_braces(rest, value)[1:]}{text[end:]}"
        return text[:start] + " " * (start == end) + _in_braces(rest, value) + text[end:]
    if mapping.flow_style and "<<" in _fields(mapping):  # to kubectl, it overrules what is before it
        at = int(mapping.value[-1][1].end_mark.index)
        return f"{text[:at]} , {name}: {_in_braces(rest, value)}{text[at:]}"
    if mapping.flow_style:
        at = text.index("{", mapping.start_mark.index) + 1
        key = f'"{name}"' if text[at:].lstrip()[:1] == '"' else name
        return f"{text[:at]}{key}: {_in_braces(rest, value)}{', ' * bool(mapping.value)}{text[at:]}"

    newline, column = "\r\n" if "\r\n" in text else "\n", mapping.value[0][0].start_mark.column
    lines = [f"{' ' * (column + 2 * depth)}{key}:" for depth, key in enumerate(path)]
    if at_start:
        at = int(mapping.value[0][0].start_mark.index)
        return f"{text[:at]}{newline.join(lines).lstrip()} {value}{newline}{' ' * column}{text[at:]}"
    at = _end_of_line(text, _last_value(mapping).end_mark.index)
    return text[:at] + newline + newline.join(lines) + f" {value}" + text[at:]


def _in_braces(path: list[str], value: str) -> str:
    """Quoted, in case the file is JSON."""
    return f'{{"{path[0]}": {_in_braces(path[1:], value)}}}' if path else value


def _last_value(node: yaml.Node) -> yaml.Node:
    """A block's own end is past the comments that follow it."""
    if not isinstance(node, yaml.CollectionNode) or node.flow_style:
        return node
    return _last_value(node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1])


def _end_of_line(text: str, index: int) -> int:
    """A literal block ends after its last line end."""
    index -= len(text[:index]) - len(text[:index].rstrip())
    return index + len(re.split("[\r\n]", text[index:], maxsplit=1)[0])
