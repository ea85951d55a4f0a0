"""Writes knobs into a manifest. It splices text, since any YAML writer would lay the rest out anew."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import yaml

from setpoint_operator.documents import ManifestError
from setpoint_operator.manifest import parse_manifests
from setpoint_operator.spec import KIND

_READ_AS_SPACES = re.compile("[\xa0\udc80-\udcff]|\t(?=[ \t]*\r?$)", re.MULTILINE)


def with_knobs(content: bytes, name: str, knobs: Mapping[str, float]) -> bytes:
    """Raises ManifestError, rather than change anything else."""
    wanted = _specs(content)
    wanted[name]["engine"] |= knobs
    encoding = json.detect_encoding(content)
    with suppress(yaml.YAMLError, LookupError, ManifestError):
        text = content.decode(encoding, "surrogateescape")
        for knob, value in knobs.items():
            text = _with_value(text, _spec_node(text, name), ["engine", knob], str(value))
        if _specs(edited := text.encode(encoding, "surrogateescape")) == wanted:
            return edited
    raise ManifestError(
        "the knobs can't be written without changing something else, as when an anchor shares them or "
        "they are past its bounds; merge status.tuning.patch by hand"
    )


def _specs(content: bytes) -> dict[str, dict[str, Any]]:
    manifests = parse_manifests(content)
    specs = {each.name: each.spec.model_dump() for each in manifests}
    if len(specs) < len(manifests):
        raise ManifestError(f"two of its {KIND}s have the same name")
    return specs


def _spec_node(text: str, name: str) -> yaml.MappingNode:
    for document in yaml.compose_all(_READ_AS_SPACES.sub(" ", text), yaml.SafeLoader):
        fields = _fields(document)
        if (
            "spec" in fields
            and fields["kind"].value == KIND
            and _fields(fields["metadata"])["name"].value == name
        ):
            spec: yaml.MappingNode = fields["spec"]
            return spec
    raise LookupError(name)


def _fields(node: yaml.Node) -> dict[str, Any]:
    return {key.value: value for key, value in node.value} if isinstance(node, yaml.MappingNode) else {}


def _with_value(text: str, mapping: yaml.MappingNode, path: list[str], value: str) -> str:
    name, *rest = path
    if isinstance(node := _fields(mapping).get(name), yaml.MappingNode):
        return _with_value(text, node, rest, value)
    if node is not None:  # a number, or nothing
        start, end = int(node.start_mark.index), int(node.end_mark.index)
        return text[:start] + " " * (start == end) + _in_braces(rest, value) + text[end:]
    if mapping.flow_style:
        at = text.index("{", mapping.start_mark.index) + 1
        key = f'"{name}"' if text[at:].lstrip()[:1] == '"' else name
        return f"{text[:at]}{key}: {_in_braces(rest, value)}{', ' * bool(mapping.value)}{text[at:]}"

    newline, column = "\r\n" if "\r\n" in text else "\n", mapping.value[0][0].start_mark.column
    lines = [f"{' ' * (column + 2 * depth)}{key}:" for depth, key in enumerate(path)]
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
