"""Reads an LLMDeployment, from YAML or from the API server, and says plainly what is wrong with it."""

import re
from base64 import b64decode
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from setpoint_operator.rules import LABEL_KEY, LABEL_VALUE
from setpoint_operator.spec import API_VERSION, KIND, NAME_PATTERN, NAME_RULE, Spec

MAX_MANIFEST_BYTES = 1 << 20
_MOST_VALUES = 500_000
_TOP_LEVEL = ("apiVersion", "kind", "metadata", "spec", "status")
_METADATA = (
    *("name", "namespace", "labels", "annotations", "finalizers", "ownerReferences", "generateName"),
    # What a cluster adds, in a file that was saved from one.
    *("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink"),
    *("deletionTimestamp", "deletionGracePeriodSeconds"),
)
_NAMESPACE = "[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_TAG = "tag:yaml.org,2002:"
_EXPONENT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]{1,2}")
Parsed = TypeVar("Parsed")


class ManifestError(ValueError):
    pass


@dataclass(frozen=True)
class Manifest:
    name: str
    spec: Spec
    namespace: str | None = None
    secrets: Mapping[str, Mapping[str, bytes]] = field(default_factory=dict, repr=False)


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

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        if kind is yaml.ScalarNode and implicit[0]:
            if _EXPONENT.fullmatch(value):
                return f"{_TAG}float"
            if ":" in value or tag in (f"{_TAG}timestamp", f"{_TAG}value"):  # 1:30, a date, and =
                return f"{_TAG}str"
        return tag

    def construct_number(self, node: yaml.ScalarNode) -> float:
        """On its way to a cluster as JSON, 2.0 becomes 2."""
        number = self.construct_yaml_float(node)
        return int(number) if number.is_integer() and abs(number) < 2**63 else number


_Loader.add_constructor(f"{_TAG}float", _Loader.construct_number)


def read_manifest(path: Path) -> Manifest:
    return _read(path, parse_manifest)


def read_manifests(path: Path) -> list[Manifest]:
    """For a cluster, which refuses a little that `setpoint up` takes."""
    return _read(path, partial(parse_manifests, for_cluster=True))


def _read(path: Path, parse: Callable[[bytes], Parsed]) -> Parsed:
    try:
        with path.open("rb") as file:
            return parse(file.read(MAX_MANIFEST_BYTES + 1))
    except OSError as error:
        raise ManifestError(f"{path}: {error.strerror}") from None
    except ManifestError as error:
        raise ManifestError(f"{path}: {error}") from None


def parse_manifest(content: bytes) -> Manifest:
    manifests = parse_manifests(content)
    if len(manifests) > 1:
        raise ManifestError(
            f"it has {len(manifests)} {KIND}s; give each its own file, --port and --state-dir"
        )
    return manifests[0]


def parse_manifests(content: bytes, *, for_cluster: bool = False) -> list[Manifest]:
    """Secrets in the file are read too. Other kinds of object are for a cluster, and are passed over."""
    documents = [each for document in _documents(content) for each in _objects_in(document)]
    ours = [document for document in documents if document.get("kind") == KIND]
    if not ours:
        found = "".join(
            f", not {each['kind']!r:.40}" for each in documents[:1] if isinstance(each.get("kind"), str)
        )
        raise ManifestError(f"no document has `kind: {KIND}`{found}")
    manifests = [_manifest(document, documents, is_alone=len(ours) == 1) for document in ours]
    if for_cluster:
        for document in documents:
            if problem := next(_refusals_of_a_cluster(document), None):
                name = f"{_metadata(document).get('name')!s:.64}: " if len(documents) > 1 else ""
                raise ManifestError(name + problem)
    return manifests


def _refusals_of_a_cluster(document: dict[Any, Any]) -> Iterator[str]:
    """For a document whose spec is valid."""
    if document.get("kind") != KIND:
        if document.get("apiVersion") == API_VERSION:
            yield f"kind must be {KIND}, not {document.get('kind')!r:.40}"
        return
    yield from _refusals_of_metadata(_metadata(document))
    for section, quantities in (document["spec"].get("resources") or {}).items():
        for name, value in (quantities or {}).items():
            if isinstance(value, float):  # a CRD's field can be a whole number or text, but not also this
                yield f'spec.resources.{section}.{name} must be in quotes for a cluster: "{value}"'


def _refusals_of_metadata(metadata: dict[Any, Any]) -> Iterator[str]:
    if metadata.get("namespace") and not re.fullmatch(_NAMESPACE, metadata["namespace"]):
        yield "metadata.namespace must be at most 63 lower-case letters, digits and dashes"
    for section, value_pattern in (("labels", f"({LABEL_VALUE})?"), ("annotations", "(?s).*")):
        entries = metadata.get(section) or {}
        if not isinstance(entries, dict):
            yield f"metadata.{section} must be a mapping"
            continue
        for key, value in entries.items():
            where, text = f"metadata.{section}.{key!s:.64}", "" if value is None else value
            if not re.fullmatch(LABEL_KEY, str(key) if section == "labels" else str(key).lower()):
                yield f"{where} must be a key such as team or example.com/team"
            elif not isinstance(text, str):
                yield f"{where} must be text, in quotes"
            elif not re.fullmatch(value_pattern, text):
                yield f"{where} must be at most 63 letters, digits, -, _ and ."


def _objects_in(document: object) -> list[dict[Any, Any]]:
    """`kubectl get -o yaml` wraps several in a List."""
    items = document.get("items") if isinstance(document, dict) and document.get("kind") == "List" else None
    return [each for each in (items if isinstance(items, list) else [document]) if isinstance(each, dict)]


def _manifest(document: dict[Any, Any], others: list[dict[Any, Any]], *, is_alone: bool) -> Manifest:
    if document.get("apiVersion") != API_VERSION:
        raise ManifestError(f"apiVersion must be {API_VERSION}")
    metadata = _metadata(document)
    for parents, fields, known in (([], document, _TOP_LEVEL), (["metadata"], metadata, _METADATA)):
        if unknown := [key for key in fields if key not in known]:
            raise ManifestError(_unknown_field(parents, unknown[0], list(known)))
    name, namespace = metadata.get("name"), metadata.get("namespace")
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name):
        raise ManifestError(f"metadata.name {NAME_RULE}")
    if not isinstance(namespace, str | None):
        raise ManifestError("metadata.namespace must be text; put it in quotes")
    try:
        spec = parse_spec(document.get("spec") or {})
    except ManifestError as error:
        raise error if is_alone else ManifestError(f"{name}: {error}") from None
    secrets = {
        str(_metadata(each).get("name")): _entries(each)
        for each in others
        if each.get("kind") == "Secret"
        and (not namespace or _metadata(each).get("namespace") in (None, namespace))
    }
    return Manifest(name, spec, namespace, secrets)


def _metadata(document: dict[Any, Any]) -> dict[Any, Any]:
    return document["metadata"] if isinstance(document.get("metadata"), dict) else {}


def _entries(secret: dict[Any, Any]) -> dict[str, bytes]:
    """Leaves out what can't be read, such as an encrypted value: it matters only to whoever needs it."""
    entries = {}
    for section in ("data", "stringData"):
        for key, value in secret[section].items() if isinstance(secret.get(section), dict) else ():
            if isinstance(value, str):
                with suppress(ValueError):
                    is_text = section == "stringData"
                    entries[str(key)] = (
                        value.encode() if is_text else b64decode("".join(value.split()), validate=True)
                    )
    return entries


def parse_spec(fields: object) -> Spec:
    try:
        return Spec.model_validate(fields)
    except ValidationError as error:
        # A misspelt field comes first: it is usually why another one is missing.
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise ManifestError(_explain(problem)) from None


def _documents(content: bytes) -> list[object]:
    if len(content) > MAX_MANIFEST_BYTES:
        raise ManifestError(f"a manifest must be at most {MAX_MANIFEST_BYTES >> 20} MiB")
    try:
        try:
            text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8")
        except UnicodeDecodeError:
            text = content.decode("cp1252", errors="replace")
        # Joined files have a BOM inside, and editors leave tabs at line ends. PyYAML takes neither.
        text = re.sub(r"(?m)^\ufeff|(?<![ \t])[ \t]+(?=\r?$)", "", text)
        # Text copied from a web page has no-break spaces where it had indents, and after colons.
        text = re.sub(r"(?m)(^|:)[ \xa0]+", lambda spaces: spaces[0].replace("\xa0", " "), text)
        documents = list(yaml.load_all(text, _Loader))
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


def _explain(problem: ErrorDetails) -> str:
    path = problem["loc"]
    where = _dotted(path)
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        return _unknown_field([_dotted(path[:-1])], path[-1], list(_fields_at(path[:-1])))
    if problem["type"] == "missing":
        return f"{where} is required"
    if problem["type"] == "model_type":
        return f"{where} must be a mapping of {', '.join(_fields_at(path))}"
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if not path:
        return f"spec: {message}"
    if problem["type"].startswith(("greater_than", "less_than")):
        message = f"must be {_range_of(_fields_at(path[:-1])[str(path[-1])])}"
    if problem["type"] == "string_type" and isinstance(problem["input"], int | float):
        message = "must be text, in quotes"
    given = f", not {problem['input']!r:.60}" if isinstance(problem["input"], str | int | float) else ""
    return f"{where}{' ' if message.startswith('must') else ': '}{message}{given}"


def _dotted(path: Sequence[str | int]) -> str:
    return "spec" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)


def _unknown_field(parents: list[str], name: object, known: list[str]) -> str:
    guess = get_close_matches(str(name), known, n=1)
    hint = f" (did you mean {guess[0]}?)" if guess else ""
    return (
        f"{'.'.join([*parents, str(name)[:64]])} is not a field{hint}; the fields here are {', '.join(known)}"
    )


def _fields_at(path: Sequence[str | int]) -> dict[str, Any]:
    """The JSON schemas of a section's fields, by name."""
    root = section = Spec.model_json_schema()
    for part in path:
        section = section["items"] if isinstance(part, int) else section["properties"][part]
        section = section.get("anyOf", [section])[0]
        if "$ref" in section:
            section = root["$defs"][section["$ref"].rpartition("/")[2]]
    return dict(section["properties"])


def _range_of(schema: dict[str, Any]) -> str:
    schema = schema.get("anyOf", [schema])[0]
    if "exclusiveMinimum" in schema:
        return f"above {schema['exclusiveMinimum']} and at most {schema['maximum']}"
    return f"from {schema['minimum']} to {schema['maximum']}"
