"""From a manifest's bytes to its YAML documents, as kubectl reads them."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import yaml
from yaml.composer import Composer

MAX_MANIFEST_BYTES = 1 << 20
ALIAS = "tag:setpoint.dev,alias"
_MOST_VALUES = 500_000
_TAG = "tag:yaml.org,2002:"
_EXPONENT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]{1,2}")
_ODD_TAG, _ODD = "tag:setpoint.dev,kubectl", re.compile(r"[yYnN]|[-+]?(0o[0-7]+|0[0-9]+|\.[0-9]+)")
_ADVICE = {  # for a file that isn't valid, by what it has
    r"(?m)^ *\t": "indent with spaces",
    r"\xa0": "replace its no-break spaces, which text from a web page may have, with plain ones",
}


class _Loader(Composer, yaml.CSafeLoader):
    """libyaml scans as kubectl does. Its composer is left out, because deep nesting crashes it."""

    def __init__(self, text: str, *, last_key_wins: bool = False) -> None:
        self._last_key_wins = last_key_wins
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuses a key with two values, where PyYAML would silently keep the last."""
        node = super().compose_mapping_node(anchor)
        seen: dict[str, object] = {}  # as written, before `<<` adds keys
        for key, value in () if self._last_key_wins else node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen and seen[key.value] != value.value:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is given twice", problem_mark=key.start_mark
                    )
                seen[key.value] = value.value
        return node

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        """A comment may be in any encoding. A value's can't be guessed."""
        node = super().compose_scalar_node(anchor)
        if "\N{REPLACEMENT CHARACTER}" in node.value:
            raise yaml.MarkedYAMLError(
                problem="this text isn't UTF-8; save the file as UTF-8", problem_mark=node.start_mark
            )
        if not node.style and re.search(r"(^|:)\xa0", node.value):
            raise yaml.MarkedYAMLError(
                problem="this isn't the key or value that it seems", problem_mark=node.start_mark
            )
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)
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


class _LayoutLoader(_Loader):
    def compose_node(self, parent: Any, index: Any) -> Any:
        if not self.check_event(yaml.AliasEvent):
            return super().compose_node(parent, index)
        alias: Any = self.get_event()
        return yaml.ScalarNode(ALIAS, alias.anchor, alias.start_mark, alias.end_mark)


def layout_of(text: str) -> list[yaml.Node]:
    """Each document's nodes, where they are written: an alias is a scalar, and not what it stands for."""
    return list(yaml.compose_all(text, _LayoutLoader))


def read_documents(content: bytes, *, for_cluster: bool, last_key_wins: bool = False) -> list[object]:
    if len(content) > MAX_MANIFEST_BYTES:
        raise ValueError(f"a manifest must be at most {MAX_MANIFEST_BYTES >> 20} MiB")
    # Files that were joined have a byte-order mark inside.
    text = content.decode(json.detect_encoding(content), errors="replace").replace("\ufeff", "")
    try:
        loader: Any = partial(_ClusterLoader if for_cluster else _Loader, last_key_wins=last_key_wins)
        documents = list(yaml.load_all(text, loader))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        advice = (why for mark, why in _ADVICE.items() if re.search(mark, text))
        raise ValueError("; ".join([f"{line}not valid YAML: {error.problem}", *advice])) from None
    except Exception as error:  # a value that doesn't suit its tag, say, raises whatever parsing it raised
        raise ValueError(f"not valid YAML: {' '.join(str(error).split())[:200]}") from None
    if sum(1 for _ in islice(_values_in(documents), _MOST_VALUES + 1)) > _MOST_VALUES:
        raise ValueError(f"its anchors repeat to more than {_MOST_VALUES:,} values")
    return documents


def _values_in(root: list[Any] | dict[Any, Any]) -> Iterator[object]:
    containers = [root]
    while containers:
        container = containers.pop()
        for value in container.values() if isinstance(container, dict) else container:
            yield value
            if isinstance(value, dict | list):
                containers.append(value)
