"""Reads our resources, from a file's documents or from the API server."""

import re
from base64 import b64decode
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from setpoint_operator.manifest.documents import MAX_MANIFEST_BYTES, read_documents
from setpoint_operator.spec import SharedGatewaySpec, Spec, TunerSpec
from setpoint_operator.spec.deployment import NO_IMAGE_FOR_IT
from setpoint_operator.spec.errors import explain, unknown_field
from setpoint_operator.spec.names import API_VERSION, GATEWAY_KIND, KIND, NAME_PATTERN, NAME_RULE, TUNER_KIND
from setpoint_operator.spec.rules import LABEL_KEY, LABEL_VALUE
from setpoint_operator.spec.section import Section
from setpoint_operator.spec.tenancy import BUDGET_NEEDS_A_STORE
from setpoint_operator.spec.tuner import ONLY_UNDER_UP

_KINDS = (KIND, GATEWAY_KIND, TUNER_KIND)
LISTS = ("List", "DeploymentList", *(f"{kind}List" for kind in _KINDS))
_WORKLOADS = ("Deployment", "StatefulSet", "LeaderWorkerSet")
_FOR_A_WORKLOAD = (
    ". To tune the vLLM in it as it is, run `setpoint attach FILE`. To convert it, run `setpoint import FILE`"
)
_TOP_LEVEL = ("apiVersion", "kind", "metadata", "spec", "status")
_METADATA = (
    *("name", "namespace", "labels", "annotations", "finalizers", "ownerReferences", "generateName"),
    # What a cluster adds, in a file that was saved from one.
    *("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink"),
    *("deletionTimestamp", "deletionGracePeriodSeconds"),
)
_NAMESPACE = "[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
Document = dict[Any, Any]
Parsed = TypeVar("Parsed")
_Spec = TypeVar("_Spec", bound=Section)


class ManifestError(ValueError):
    pass


@dataclass(frozen=True)
class Manifest(Generic[_Spec]):
    name: str
    spec: _Spec
    namespace: str | None = None
    secrets: Mapping[str, Mapping[str, bytes]] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Bundle:
    """All of our resources in one file."""

    deployments: list[Manifest[Spec]]
    gateways: list[Manifest[SharedGatewaySpec]]
    tuners: list[Manifest[TunerSpec]] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [each.name for kind in (self.gateways, self.deployments, self.tuners) for each in kind]


def read_bundle(path: Path) -> Bundle:
    """For a cluster."""
    return _read(path, partial(parse_bundle, for_cluster=True))


def read_local_bundle(path: Path) -> Bundle:
    """For `setpoint up`, which has one port: a lone deployment's, or an LLMGateway's."""
    return _read(path, _parse_local_bundle)


def read_manifest(path: Path) -> Manifest[Spec]:
    first, *others = read_any_manifests(path)
    if others:
        raise ManifestError(f"{path}: it has {1 + len(others)} {KIND}s; give each its own file")
    return first


def read_any_manifests(path: Path) -> list[Manifest[Spec]]:
    return _read(path, parse_manifests)


def read_objects(path: Path, convert: Callable[[list[Document]], Parsed]) -> Parsed:
    """Kubernetes objects of any kind. Of a key that is given twice, as charts do, the last counts."""
    return _read(path, lambda content: convert(objects_of(content, last_key_wins=True)))


def objects_of(content: bytes, *, for_cluster: bool = False, last_key_wins: bool = False) -> list[Document]:
    try:
        documents = read_documents(content, for_cluster=for_cluster, last_key_wins=last_key_wins)
    except ValueError as error:
        raise ManifestError(str(error)) from None
    return [each for document in documents for each in _objects_in(document)]


def _read(path: Path, parse: Callable[[bytes], Parsed]) -> Parsed:
    try:
        with path.open("rb") as file:
            return parse(file.read(MAX_MANIFEST_BYTES + 1))
    except OSError as error:
        raise ManifestError(f"{path}: {error.strerror}") from None
    except ManifestError as error:
        raise ManifestError(f"{path}: {error}") from None


def parse_manifests(content: bytes, *, for_cluster: bool = False) -> list[Manifest[Spec]]:
    if not (bundle := parse_bundle(content, for_cluster=for_cluster)).deployments:
        other = GATEWAY_KIND if bundle.gateways else TUNER_KIND
        raise ManifestError(f"no document has `kind: {KIND}`, not {other!r}")
    return bundle.deployments


def _parse_local_bundle(content: bytes) -> Bundle:
    bundle = parse_bundle(content)
    gateways, names = [each.name for each in bundle.gateways], [each.name for each in bundle.deployments]
    if len(gateways) > 1:
        raise ManifestError(
            f"it has {len(gateways)} {GATEWAY_KIND}s; give each its own file, --port and --state-dir"
        )
    if len(names) > 1 and not gateways:
        raise ManifestError(
            f"it has {len(names)} {KIND}s; give each its own file, --port and --state-dir, "
            f"or add an {GATEWAY_KIND}"
        )
    for tuner in bundle.tuners:
        if not tuner.spec.endpoints:
            raise ManifestError(f"{tuner.name}: targetRef needs a cluster; here, give spec.endpoints")
        if [*names, *(each.name for each in bundle.tuners)].count(tuner.name) > 1:
            raise ManifestError(f"two of its resources are named {tuner.name}")
    for each in bundle.deployments:
        if names.count(each.name) > 1:
            raise ManifestError(f"two of its {KIND}s are named {each.name}")
        if (ref := each.spec.gateway.ref) and ref not in gateways:
            raise ManifestError(f"{each.name} joins {GATEWAY_KIND} {ref}, which must be in the same file")
    return bundle


def parse_bundle(content: bytes, *, for_cluster: bool = False) -> Bundle:
    """Secrets in the file are read too. Other kinds of object are for a cluster, and are passed over."""
    documents = objects_of(content, for_cluster=for_cluster)
    ours = [document for document in documents if document.get("kind") in _KINDS]
    if not ours:
        found = "".join(
            f", not {each['kind']!r:.40}" for each in documents[:1] if isinstance(each.get("kind"), str)
        )
        is_a_workload = any(each.get("kind") in _WORKLOADS for each in documents)
        raise ManifestError(f"no document has `kind: {KIND}`{found}{_FOR_A_WORKLOAD * is_a_workload}")
    bundle = Bundle(
        [_resource(each, Spec, documents, len(ours)) for each in ours if each["kind"] == KIND],
        [
            _resource(each, SharedGatewaySpec, documents, len(ours))
            for each in ours
            if each["kind"] == GATEWAY_KIND
        ],
        [_resource(each, TunerSpec, documents, len(ours)) for each in ours if each["kind"] == TUNER_KIND],
    )
    if for_cluster:
        named = Counter(
            (each["kind"], _metadata(each).get("namespace"), each["metadata"]["name"]) for each in ours
        )
        if twice := next((key for key, uses in named.items() if uses > 1), None):
            raise ManifestError(f"two of its {twice[0]}s are named {twice[2]}")
        for document in documents:
            if problem := next(_refusals_of_a_cluster(document), None):
                name = f"{_metadata(document).get('name')!s:.64}: " if len(documents) > 1 else ""
                raise ManifestError(name + problem)
    return bundle


def _refusals_of_a_cluster(document: Document) -> Iterator[str]:
    """For a document whose spec is valid."""
    if document.get("kind") not in _KINDS:
        if document.get("apiVersion") == API_VERSION:
            yield f"kind must be {KIND}, {GATEWAY_KIND} or {TUNER_KIND}, not {document.get('kind')!r:.40}"
        return
    yield from _refusals_of_metadata(_metadata(document))
    yield from _fractional_quantities(document.get("spec"), "spec")
    if document["kind"] == TUNER_KIND and document["spec"].keys() & {"endpoints", "routerMetrics"}:
        yield ONLY_UNDER_UP
    if document["kind"] == KIND:
        spec = parse_spec(document["spec"])
        if spec.resources.has_other_accelerator and not spec.pod.image:
            yield NO_IMAGE_FOR_IT
        if spec.gateway.lacks_a_store_for(spec.tenants):
            yield BUDGET_NEEDS_A_STORE
    if document["kind"] == GATEWAY_KIND:
        shared = SharedGatewaySpec.model_validate(document.get("spec") or {})
        if shared.lacks_a_store_for(shared.tenants):
            yield BUDGET_NEEDS_A_STORE


def _fractional_quantities(fields: object, path: str) -> Iterator[str]:
    """A CRD's field can be a whole number or text, but not also a fraction."""
    if isinstance(fields, float) and ".resources." in path:
        yield f'{path} must be in quotes for a cluster: "{fields}"'
    elif isinstance(fields, dict | list):
        for key, each in fields.items() if isinstance(fields, dict) else enumerate(fields):
            yield from _fractional_quantities(each, f"{path}.{key}")


def _refusals_of_metadata(metadata: Document) -> Iterator[str]:
    if metadata.get("namespace") and not re.fullmatch(_NAMESPACE, metadata["namespace"]):
        yield "metadata.namespace must be at most 63 lower-case letters, digits and dashes"
    for section, value_pattern in (("labels", f"({LABEL_VALUE})?"), ("annotations", "(?s).*")):
        entries = metadata.get(section) or {}
        if not isinstance(entries, dict):
            yield f"metadata.{section} must be a mapping"
            continue
        for key, value in entries.items():
            where = f"metadata.{section}.{key!s:.64}"
            if not re.fullmatch(LABEL_KEY, str(key) if section == "labels" else str(key).lower()):
                yield f"{where} must be a key such as team or example.com/team"
            elif not isinstance(value, str):
                yield f"{where} must be text, in quotes"
            elif not re.fullmatch(value_pattern, value):
                yield f"{where} must be at most 63 letters, digits, -, _ and ."


def _objects_in(document: object) -> list[Document]:
    """`kubectl get -o yaml` wraps several in a List."""
    items = document.get("items") if isinstance(document, dict) and document.get("kind") in LISTS else None
    return [each for each in (items if isinstance(items, list) else [document]) if isinstance(each, dict)]


def _resource(
    document: Document, kind: type[_Spec], others: list[Document], resources: int
) -> Manifest[_Spec]:
    if document.get("apiVersion") != API_VERSION:
        raise ManifestError(f"apiVersion must be {API_VERSION}")
    metadata = _metadata(document)
    for parents, fields, known in (([], document, _TOP_LEVEL), (["metadata"], metadata, _METADATA)):
        if unknown := [key for key in fields if key not in known]:
            raise ManifestError(unknown_field(parents, unknown[0], list(known)))
    name, namespace = metadata.get("name"), metadata.get("namespace")
    if isinstance(name, bool):
        raise ManifestError("metadata.name must be text; put it in quotes")
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name):
        raise ManifestError(f"metadata.name {NAME_RULE}")
    if not isinstance(namespace, str | None):
        raise ManifestError("metadata.namespace must be text; put it in quotes")
    try:
        spec = _parse(kind, document.get("spec") or {})
        if isinstance(spec, Spec):
            _check_alternatives(spec)
    except ManifestError as error:
        raise error if resources == 1 else ManifestError(f"{name}: {error}") from None
    secrets = {
        str(_metadata(each).get("name")): _entries(each)
        for each in others
        if each.get("kind") == "Secret"
        and (not namespace or _metadata(each).get("namespace") in (None, namespace))
    }
    return Manifest(name, spec, namespace, secrets)


def _check_alternatives(spec: Spec) -> None:
    """Only each field by itself. One that doesn't go with the rest of the spec is named by the probe."""
    for index, alternative in enumerate(spec.tuning.alternatives or ()):
        try:
            Spec.model_validate(spec.fields_under(alternative))
        except ValidationError as error:
            if problem := next((each for each in error.errors() if each["loc"]), None):
                where = f"spec.tuning.alternatives[{index}]"
                raise ManifestError(explain(problem, Spec).replace("spec", where, 1)) from None


def _metadata(document: Document) -> Document:
    return document["metadata"] if isinstance(document.get("metadata"), dict) else {}


def _entries(secret: Document) -> dict[str, bytes]:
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
    return _parse(Spec, fields)


def parse_gateway_spec(fields: object) -> SharedGatewaySpec:
    return _parse(SharedGatewaySpec, fields)


def parse_tuner_spec(fields: object) -> TunerSpec:
    return _parse(TunerSpec, fields)


def _parse(kind: type[_Spec], fields: object) -> _Spec:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        # A misspelt field comes first: it is usually why another one is missing.
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise ManifestError(explain(problem, kind)) from None
