"""Reads an LLMDeployment, from YAML or from the API server, and says plainly what is wrong with it."""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from setpoint_operator.spec import API_VERSION, KIND, NAME_PATTERN, NAME_RULE, Spec

MAX_MANIFEST_BYTES = 1 << 20
_TOP_LEVEL = ("apiVersion", "kind", "metadata", "spec", "status")


class ManifestError(ValueError):
    pass


@dataclass(frozen=True)
class Manifest:
    name: str
    spec: Spec


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, where PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_manifest(path: Path) -> Manifest:
    try:
        with path.open("rb") as file:
            return parse_manifest(file.read(MAX_MANIFEST_BYTES + 1))
    except OSError as error:
        raise ManifestError(f"{path}: {error.strerror}") from None
    except ManifestError as error:
        raise ManifestError(f"{path}: {error}") from None


def parse_manifest(content: bytes) -> Manifest:
    """Other kinds of object may share the file. They are for a cluster, and are passed over."""
    documents = [document for document in _documents(content) if isinstance(document, dict)]
    ours = [document for document in documents if document.get("kind") == KIND]
    if not ours:
        found = "".join(
            f", not {each['kind']!r:.40}" for each in documents[:1] if isinstance(each.get("kind"), str)
        )
        raise ManifestError(f"no document has `kind: {KIND}`{found}")
    if len(ours) > 1:
        raise ManifestError(f"it has {len(ours)} {KIND}s; give each its own file, --port and --state-dir")
    document = ours[0]
    if document.get("apiVersion") != API_VERSION:
        raise ManifestError(f"apiVersion must be {API_VERSION}")
    if unknown := [key for key in document if key not in _TOP_LEVEL]:
        raise ManifestError(_unknown_field([], unknown[0], list(_TOP_LEVEL)))
    metadata = document.get("metadata")
    name = metadata.get("name") if isinstance(metadata, dict) else None
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name):
        raise ManifestError(f"metadata.name {NAME_RULE}")
    return Manifest(name, parse_spec(document.get("spec") or {}))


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
        return list(yaml.load_all(text, _Loader))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = "; indent with spaces" if "'\\t'" in str(error.problem) else ""
        raise ManifestError(f"{line}not valid YAML: {error.problem}{hint}") from None
    except Exception as error:  # a value that doesn't suit its tag, say, raises whatever parsing it raised
        raise ManifestError(f"not valid YAML: {' '.join(str(error).split())[:200]}") from None


def _explain(problem: ErrorDetails) -> str:
    path = [str(part) for part in problem["loc"]]
    where = ".".join(["spec", *path])
    if problem["type"] == "extra_forbidden":
        return _unknown_field(["spec", *path[:-1]], path[-1], list(_fields_at(path[:-1])))
    if problem["type"] == "missing":
        return f"{where} is required"
    if problem["type"] == "model_type":
        return f"{where} must be a mapping of {', '.join(_fields_at(path))}"
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if not path:
        return f"spec: {message}"
    if problem["type"].startswith(("greater_than", "less_than")):
        message = f"must be {_range_of(_fields_at(path[:-1])[path[-1]])}"
    given = f", not {problem['input']!r:.60}" if isinstance(problem["input"], str | int | float) else ""
    return f"{where}{' ' if message.startswith('must') else ': '}{message}{given}"


def _unknown_field(parents: list[str], name: object, known: list[str]) -> str:
    guess = get_close_matches(str(name), known, n=1)
    hint = f" (did you mean {guess[0]}?)" if guess else ""
    return (
        f"{'.'.join([*parents, str(name)[:64]])} is not a field{hint}; the fields here are {', '.join(known)}"
    )


def _fields_at(path: list[str]) -> dict[str, Any]:
    """The JSON schemas of a section's fields, by name."""
    section: Any = Spec
    for name in path:
        section = next(field.annotation for field in section.model_fields.values() if field.alias == name)
    assert issubclass(section, BaseModel)
    return dict(section.model_json_schema()["properties"])


def _range_of(schema: dict[str, Any]) -> str:
    schema = schema.get("anyOf", [schema])[0]
    if "exclusiveMinimum" in schema:
        return f"above {schema['exclusiveMinimum']} and at most {schema['maximum']}"
    return f"from {schema['minimum']} to {schema['maximum']}"
