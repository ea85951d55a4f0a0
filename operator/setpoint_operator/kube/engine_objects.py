"""The engines' objects. Nothing that changes live enters the pod template.

A given spec must keep giving the same template from release to release, or an upgrade of the operator
would roll every engine. tests/fixtures/ holds released templates to check that against.
"""

from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum

from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.wire import COMMIT_VARIABLE, GATEWAY_ONLY_VARIABLE, KNOBS_VARIABLE
from setpoint_gateway.config import CANARY_ANNOTATION
from setpoint_operator.kube.objects import (
    CANARY,
    CHECK,
    ENGINE,
    KNOBS,
    PORT,
    USER,
    Expanded,
    Object,
    Owner,
    by_name,
    deployment,
    digest_of,
    evictable,
    hardened,
    placement,
    probe,
    template_digest,
)
from setpoint_operator.runtimes import runtime_of
from setpoint_operator.runtimes.interface import Images
from setpoint_operator.runtimes.plugin import ARCHIVE, plugin_archive
from setpoint_operator.spec import GROUP, Spec
from setpoint_operator.spec.source import S3Spec, claim_of, download_name, is_in_s3
from setpoint_operator.spec.units import amount
from setpoint_operator.workloads import LOAD_SECONDS, CanaryEngines, live_variables

_PLUGIN = "plugin"
_KEYS = {KNOBS_VARIABLE: "knobs.json", GATEWAY_ONLY_VARIABLE: "gateway-only"}
_PIN = "commit-"
_TRACK_LABEL = f"{GROUP}/track"
_CHECK_REQUESTS = {"cpu": "100m", "memory": "1Gi"}
_DEFAULT_IMAGE = f"{GROUP}/default-image"
_MODEL_MOUNT, _CACHE_MOUNT, _PLUGIN_MOUNT = "/model", "/cache", "/plugin"
_DISK = "ephemeral-storage"
_DOWNLOAD_ON_A_CPU, _DOWNLOAD_ON_A_GPU = "5Gi", "20Gi"  # about a 2B and an 8B model, in 16 bits


class _Layout(IntEnum):
    """What each form of the template added. Running engines keep theirs until they must roll anyway."""

    FIRST = 0
    GATEWAY_ONLY = 1
    DISK_REQUEST = 2
    COMMIT = 3


@dataclass(frozen=True)
class _Defaults:
    """What a template takes from the operator, and not from the spec."""

    image: str
    fetch_image: str
    host: str
    layout: _Layout = _Layout.COMMIT
    settings: str = KNOBS  # which ConfigMap its engines start from


def engine_objects(
    owner: Owner,
    spec: Spec,
    knobs: Knobs | None,
    images: Images,
    running: Object | None = None,
    *,
    is_ipv6: bool = False,
    commit: str | None = None,
    outgoing: Mapping[str, str] | None = None,
) -> list[Object]:
    """Engines that are `running` take up new default images only with their next roll.

    `outgoing` is the ConfigMap's data while engines of an earlier template remain, which may yet restart.
    """
    defaults = _defaults(spec, images, KNOBS, is_ipv6=is_ipv6)
    settings = _settings(owner, KNOBS, spec, knobs, commit)
    settings["data"] = {
        key: each for key, each in (outgoing or {}).items() if key.startswith(_PIN)
    } | settings["data"]
    kept = running and _as_it_runs(owner, spec, running, defaults)
    return [settings, kept or _deployment(owner, spec, defaults)]


def canary_objects(owner: Owner, canary: CanaryEngines, images: Images, *, is_ipv6: bool) -> list[Object]:
    """Its pods have the engines' labels, so the gateway, the NetworkPolicy and Prometheus all find them."""
    track, spec = {_TRACK_LABEL: CANARY}, canary.spec
    pod = {
        "labels": (spec.pod.labels or {}) | track,
        "annotations": (spec.pod.annotations or {}) | {CANARY_ANNOTATION: str(canary.percent)},
    }
    spec = spec.model_copy(update={"pod": spec.pod.model_copy(update=pod)})
    built = _deployment(owner, spec, _defaults(spec, images, CANARY, is_ipv6=is_ipv6))
    built["metadata"]["name"] = owner.child_name(CANARY)
    built["spec"]["selector"]["matchLabels"] |= track
    return [_settings(owner, CANARY, spec, canary.knobs, canary.commit), built]


def check_objects(owner: Owner, spec: Spec, images: Images, *, is_ipv6: bool) -> list[Object]:
    """One pod with the engines' image, identity and volumes, and no GPU. It is ready once it has passed."""
    runtime, defaults = runtime_of(spec), _defaults(spec, images, CHECK, is_ipv6=is_ipv6)
    limits = {name: each for name, each in spec.resources.limits.items() if name in _CHECK_REQUESTS}
    requests = {name: min(each, limits.get(name, each), key=amount) for name, each in _CHECK_REQUESTS.items()}
    if is_in_s3(spec.model):  # it is fetched whole
        requests |= {
            name: each
            for name, each in _resources(spec, asks_for_disk=True).get("requests", {}).items()
            if name == _DISK
        }
    container = {
        "command": [runtime.check_program],
        "args": runtime.check_arguments(spec, _folder(spec), [f"--host={defaults.host}", f"--port={PORT}"]),
        "env": _engine_environment(spec),
        "resources": {"requests": requests} | ({"limits": limits} if limits else {}),
    }
    container, pod = _pod(owner, spec, defaults, container)
    # On an engine's node its image is already pulled, and a ReadWriteOnce claim can be mounted.
    engines = {
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {"matchLabels": owner.labels(ENGINE)},
    }
    near = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": engines}]}
    nodes = {name: each for name, each in pod.get("affinity", {}).items() if name == "nodeAffinity"}
    pod["affinity"] = nodes | {"podAffinity": near}
    pod.pop("topologySpreadConstraints", None)
    annotations = evictable(pod["volumes"]) | (spec.pod.annotations or {})
    built = deployment(
        owner,
        CHECK,
        1,
        container,
        pod,
        labels=spec.pod.labels,
        annotations=annotations,
        surge=0,
        unavailable=1,
    )
    return [_settings(owner, CHECK, spec, None, None), built]


def _defaults(spec: Spec, images: Images, settings: str, *, is_ipv6: bool) -> _Defaults:
    image = runtime_of(spec).image(spec, images)
    if runtime_of(spec).is_ours:
        return _Defaults(
            image, image, "0.0.0.0", settings=settings
        )  # in a pod, ours takes that for both families
    return _Defaults(image, images.cpu, "::" if is_ipv6 else "0.0.0.0", settings=settings)


def _settings(owner: Owner, name: str, spec: Spec, knobs: Knobs | None, commit: str | None) -> Object:
    data = {_KEYS[name]: value for name, value in live_variables(spec, knobs).items()}
    if spec.is_on_hub:
        data[_pin_key(spec)] = commit or spec.source.revision or "main"
    settings = owner.child("ConfigMap", name, data=data)
    if not runtime_of(spec).is_ours:
        settings["binaryData"] = {ARCHIVE: b64encode(plugin_archive()).decode()}
    return settings


def _pin_key(spec: Spec) -> str:
    """One for each model, so that an engine never starts with another's commit."""
    return _PIN + digest_of([spec.model, spec.source.revision])


def _as_it_runs(owner: Owner, spec: Spec, running: Object, defaults: _Defaults) -> Object | None:
    """The Deployment with the defaults that it was made with, if the spec asks for no new process."""
    template = running["spec"]["template"]
    pod = template["spec"]
    image = running["metadata"].get("annotations", {}).get(_DEFAULT_IMAGE) or pod["containers"][0]["image"]
    fetch_image = pod["initContainers"][0]["image"] if pod.get("initContainers") else defaults.fetch_image
    for layout in reversed(_Layout):
        # The first engines can't be closed to all but the gateway, which matters once there are keys.
        if layout >= _Layout.GATEWAY_ONLY or not spec.is_shared:
            kept = _deployment(
                owner, spec, replace(defaults, image=image, fetch_image=fetch_image, layout=layout)
            )
            if template_digest(kept["spec"]["template"]) == template_digest(template):
                return kept
    return None


def _deployment(owner: Owner, spec: Spec, defaults: _Defaults) -> Object:
    runtime, is_first = runtime_of(spec), defaults.layout is _Layout.FIRST
    keys = {name: key for name, key in _KEYS.items() if not (is_first and name == GATEWAY_ONLY_VARIABLE)}
    # An image without CUDA should fail, and not serve from the CPU while it holds GPUs.
    device = ["--device=cuda"] if runtime.is_ours and spec.resources.gpus and not is_first else []
    flags, flagged = [f"--host={defaults.host}", f"--port={PORT}", *device], spec
    if spec.is_on_hub and defaults.layout >= _Layout.COMMIT:
        keys[COMMIT_VARIABLE] = _pin_key(spec)
        if not runtime.is_ours:  # ours reads the variable itself
            flags.append(Expanded(f"--revision=$({COMMIT_VARIABLE})"))
            flagged = spec.model_copy(update={"source": spec.source.model_copy(update={"revision": None})})
    live = [
        {
            "name": name,
            "valueFrom": {"configMapKeyRef": {"name": owner.child_name(defaults.settings), "key": key}},
        }
        for name, key in keys.items()
    ]
    container = {
        "command": [runtime.program],
        "args": runtime.arguments(flagged, _folder(spec), flags),
        "env": [*live, *_engine_environment(spec)],
        "resources": _resources(spec, asks_for_disk=defaults.layout >= _Layout.DISK_REQUEST),
    }
    container, pod = _pod(owner, spec, defaults, container)
    built = deployment(
        owner,
        ENGINE,
        spec.replicas,
        container,
        pod,
        labels=spec.pod.labels,
        annotations=(evictable(pod["volumes"]) if defaults.layout >= _Layout.DISK_REQUEST else {})
        | (spec.pod.annotations or {}),
        surge=spec.rollout.max_surge,
        unavailable=spec.rollout.max_unavailable,
    )
    built["metadata"]["annotations"] = {_DEFAULT_IMAGE: defaults.image}
    return built


def _pod(owner: Owner, spec: Spec, defaults: _Defaults, container: Object) -> tuple[Object, Object]:
    """All that an engine and its check have in common: the whole container, and the pod around it."""
    is_ours, (volumes, mounts) = runtime_of(spec).is_ours, _storage(owner, spec, defaults.settings)
    container = container | {
        "image": spec.pod.image or defaults.image,
        "volumeMounts": mounts,
        "startupProbe": probe("/health", period=2, failures=LOAD_SECONDS // 2),
        "readinessProbe": probe("/ready", period=2, failures=2),
    }
    pod = placement(owner, ENGINE, spec.pod)
    pod |= {"automountServiceAccountToken": False, "volumes": volumes}
    # vLLM's image supports any user who is in group 0.
    pod["securityContext"] = {} if is_ours else {"runAsGroup": 0}
    if spec.source.cache_claim_name:
        pod["securityContext"] |= {"fsGroup": USER, "fsGroupChangePolicy": "OnRootMismatch"}
    if is_in_s3(spec.model):
        image = container["image"] if is_ours else defaults.fetch_image
        pod["initContainers"] = [_fetcher(spec, container | {"image": image})]
    return container, pod


def _resources(spec: Spec, *, asks_for_disk: bool) -> Object:
    """A pod that uses disk which it didn't ask for is the first to be evicted."""
    resources = spec.resources.model_dump(exclude_defaults=True)
    is_downloaded = not (claim_of(spec.model) or spec.model.startswith("/") or spec.source.cache_claim_name)
    if asks_for_disk and is_downloaded and _DISK not in spec.resources.limits:
        size = _DOWNLOAD_ON_A_GPU if spec.resources.gpus else _DOWNLOAD_ON_A_CPU
        resources["requests"] = {_DISK: size} | resources.get("requests", {})
    return resources


def _folder(spec: Spec) -> str | None:
    if claim := claim_of(spec.model):
        return f"{_MODEL_MOUNT}/{claim.folder}"
    if is_in_s3(spec.model):
        root = _CACHE_MOUNT if spec.source.cache_claim_name else "/scratch"
        return f"{root}/{download_name(spec.model, spec.source)}"
    return None


def _storage(owner: Owner, spec: Spec, settings: str) -> tuple[list[Object], list[Object]]:
    volumes: list[Object] = []
    mounts: list[Object] = []
    is_ours = runtime_of(spec).is_ours
    if claim := claim_of(spec.model):
        volumes += [{"name": "model", "persistentVolumeClaim": {"claimName": claim.name, "readOnly": True}}]
        mounts += [{"name": "model", "mountPath": _MODEL_MOUNT, "readOnly": True}]
    if cache := spec.source.cache_claim_name:
        volumes += [{"name": "cache", "persistentVolumeClaim": {"claimName": cache}}]
        mounts += [{"name": "cache", "mountPath": _CACHE_MOUNT}]
    # Processes talk through shared memory, and a pod gets only 64 MB.
    if spec.engine.tensor_parallel_size > 1 or not is_ours:
        volumes += [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
        mounts += [{"name": "shm", "mountPath": "/dev/shm"}]
    if not is_ours:
        volumes += [{"name": _PLUGIN, "configMap": {"name": owner.child_name(settings)}}]
        mounts += [{"name": _PLUGIN, "mountPath": _PLUGIN_MOUNT, "readOnly": True}]
    volumes += [each.model_dump(exclude_none=True) for each in spec.pod.volumes or ()]
    mounts += [each.model_dump(exclude_none=True) for each in spec.pod.volume_mounts or ()]
    return volumes, mounts


def _engine_environment(spec: Spec) -> list[Object]:
    runtime = runtime_of(spec)
    environment, given = runtime.environment(spec, is_local=False), _environment(spec)
    defaults, fixed = dict(environment.defaults), dict(environment.fixed)
    if not runtime.is_ours:
        # Its image has no entry for our user, so nothing can look up a name or a home.
        defaults |= {"HOME": "/scratch/", "TMPDIR": "/scratch", "USER": "setpoint"}
        if spec.source.cache_claim_name:  # what it compiles at start is worth keeping too
            defaults["VLLM_CACHE_ROOT"] = f"{_CACHE_MOUNT}/vllm"
        theirs = [each["value"] for each in given if each["name"] == "PYTHONPATH" and each.get("value")]
        fixed["PYTHONPATH"] = ":".join([f"{_PLUGIN_MOUNT}/{ARCHIVE}", *theirs])
    first, last = (
        [{"name": name, "value": value} for name, value in each.items()] for each in (defaults, fixed)
    )
    return by_name([*first, *given, *last])


def _environment(spec: Spec) -> list[Object]:
    variables: list[Object] = []
    if spec.source.cache_claim_name:
        variables += [{"name": "HF_HOME", "value": f"{_CACHE_MOUNT}/huggingface"}]
    if token := spec.source.token_secret_ref:
        variables += [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": token.model_dump()}}]
    variables += [variable.model_dump(exclude_none=True) for variable in spec.pod.env or []]
    return by_name(variables)


def _fetcher(spec: Spec, engine: Object) -> Object:
    """Only this container holds the store's credentials."""
    s3 = spec.source.s3 or S3Spec()
    settings = [{"name": name, "value": value.replace("$", "$$")} for name, value in s3.variables().items()]
    container = {
        "image": engine["image"],
        "args": ["fetch", "--", spec.model, _folder(spec)],
        "env": by_name([*settings, *_environment(spec)]),
        "resources": engine["resources"],  # a quota wants them stated, and the pod holds them anyway
        "volumeMounts": engine["volumeMounts"],
    }
    if s3.credentials_secret_name:
        container["envFrom"] = [{"secretRef": {"name": s3.credentials_secret_name}}]
    return hardened("fetch", container)
