"""From a manifest's bytes to its YAML documents, however the file was saved."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import yaml

MAX_MANIFEST_BYTES = 1 << 20
_MOST_VALUES = 500_000
_TAG = "tag:yaml.org,2002:"
_EXPONENT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]{1,2}")
_ODD_TAG, _ODD = "tag:setpoint.dev,kubectl", re.compile(r"[yYnN]|[-+]?(0o[0-7]+|0[0-9]+|\.[0-9]+)")


class ManifestError(ValueError):
    pass


class _Loader(yaml.SafeLoader):
    """Reads values as kubectl does. Refuses a key given twice, where PyYAML would silently keep the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()  # as written, before `<<` adds keys
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return node

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        """A comment may be in any encoding. A value's can't be guessed."""
        node = super().compose_scalar_node(anchor)
        if "\N{REPLACEMENT CHARACTER}" in node.value:
            raise yaml.MarkedYAMLError(
                problem="this text isn't UTF-8; save the file as UTF-8", problem_mark=node.start_mark
            )
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        if kind is yaml.ScalarNode and implicit[0]:
            if _EXPONENT.fullmatch(value):
                return f"{_TAG}float"
            if ":" in value or tag in (f"{_TAG}timestamp", f"{_TAG}value"):  # 1:30, a date, and =
                return f"{_TAG}str"
        return tag

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """`kubectl apply` drops an entry with no value, and JSON makes text of every key."""
        return {
            json.dumps(key) if isinstance(key, int | float) else key: value
            for key, value in super().construct_mapping(node, deep).items()
            if value is not None
        }

    def construct_number(self, node: yaml.ScalarNode) -> float:
        """On its way to a cluster as JSON, 2.0 becomes 2."""
        number = self.construct_yaml_float(node)
        return int(number) if number.is_integer() and abs(number) < 2**63 else number


_Loader.add_constructor(f"{_TAG}float", _Loader.construct_number)


class _ClusterLoader(_Loader):
    """To kubectl these are booleans and numbers too. `setpoint up` leaves them as text."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        is_bare_text = kind is yaml.ScalarNode and implicit[0] and tag == f"{_TAG}str"
        return _ODD_TAG if is_bare_text and _ODD.fullmatch(value) else tag

    def construct_odd(self, node: yaml.ScalarNode) -> float:
        if node.value.isalpha():
            return node.value in "yY"
        return int(node.value, 8) if "o" in node.value else self.construct_number(node)


_ClusterLoader.add_constructor(_ODD_TAG, _ClusterLoader.construct_odd)


def read_documents(content: bytes, *, for_cluster: bool) -> list[object]:
    if len(content) > MAX_MANIFEST_BYTES:
        raise ManifestError(f"a manifest must be at most {MAX_MANIFEST_BYTES >> 20} MiB")
    try:
        text = content.decode(json.detect_encoding(content), errors="replace")
        # Joined files have a BOM inside, and editors leave tabs at line ends. PyYAML takes neither.
        text = re.sub(r"(?m)^\ufeff|(?<![ \t])[ \t]+(?=\r?$)", "", text)
        # Text copied from a web page has no-break spaces where it had indents, and after colons.
        text = re.sub(r"(?m)(^|:)[ \xa0]+", lambda spaces: spaces[0].replace("\xa0", " "), text)
        documents = list(yaml.load_all(text, _ClusterLoader if for_cluster else _Loader))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = "; indent with spaces" if "'\\t'" in str(error.problem) else ""
        raise ManifestError(f"{line}not valid YAML: {error.problem}{hint}") from None
    except Exception as error:  # a value that doesn't suit its tag, say, raises whatever parsing it raised
        raise ManifestError(f"not valid YAML: {' '.join(str(error).split())[:200]}") from None
    if sum(1 for _ in islice(_values_in(documents), _MOST_VALUES + 1)) > _MOST_VALUES:
        raise ManifestError(f"its anchors repeat to more than {_MOST_VALUES:,} values")
    return documents


def _values_in(root: list[Any] | dict[Any, Any]) -> Iterator[object]:
    containers = [root]
    while containers:
        container = containers.pop()
        for value in container.values() if isinstance(container, dict) else container:
            yield value
            if isinstance(value, dict | list):
                containers.append(value)
