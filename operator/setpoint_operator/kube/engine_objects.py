"""The engines' objects. Nothing that changes live enters the pod template.

A given spec must keep giving the same template from release to release, or an upgrade of the operator
would roll every engine. tests/fixtures/ holds released templates to check that against.
"""

from base64 import b64encode
from dataclasses import dataclass, replace
from enum import IntEnum

from setpoint_engine.core.knobs import Knobs
from setpoint_engine.core.wire import GATEWAY_ONLY_VARIABLE, KNOBS_VARIABLE
from setpoint_operator.kube.objects import (
    ENGINE,
    PORT,
    USER,
    Object,
    Owner,
    deployment,
    evictable,
    hardened,
    probe,
    template_digest,
)
from setpoint_operator.runtimes import runtime_of
from setpoint_operator.runtimes.interface import Images
from setpoint_operator.runtimes.plugin import ARCHIVE, plugin_archive
from setpoint_operator.spec import GROUP, Spec
from setpoint_operator.spec.pod import PLACEMENT_FIELDS
from setpoint_operator.spec.source import S3Spec, claim_of, download_name, is_in_s3
from setpoint_operator.workloads import LOAD_SECONDS, live_variables

_KNOBS, _PLUGIN = "knobs", "plugin"
_KEYS = {KNOBS_VARIABLE: "knobs.json", GATEWAY_ONLY_VARIABLE: "gateway-only"}
_DEFAULT_IMAGE = f"{GROUP}/default-image"
_MODEL_MOUNT, _CACHE_MOUNT, _PLUGIN_MOUNT = "/model", "/cache", "/plugin"
_DISK = "ephemeral-storage"
_DOWNLOAD_ON_A_CPU, _DOWNLOAD_ON_A_GPU = "5Gi", "20Gi"  # about a 2B and an 8B model, in 16 bits


class _Layout(IntEnum):
    """What each form of the template added. Running engines keep theirs until they must roll anyway."""

    FIRST = 0
    GATEWAY_ONLY = 1
    DISK_REQUEST = 2


@dataclass(frozen=True)
class _Defaults:
    """What a template takes from the operator, and not from the spec."""

    image: str
    fetch_image: str
    host: str
    layout: _Layout = _Layout.DISK_REQUEST


def engine_objects(
    owner: Owner,
    spec: Spec,
    knobs: Knobs | None,
    images: Images,
    running: Object | None = None,
    *,
    is_ipv6: bool = False,
) -> list[Object]:
    """Engines that are `running` take up new default images only with their next roll."""
    runtime = runtime_of(spec)
    data = {_KEYS[name]: value for name, value in live_variables(spec, knobs).items()}
    settings, image = owner.child("ConfigMap", _KNOBS, data=data), runtime.image(spec, images)
    defaults = _Defaults(image, image, "0.0.0.0")  # in a pod, ours takes that for both families
    if not runtime.is_ours:
        settings["binaryData"] = {ARCHIVE: b64encode(plugin_archive()).decode()}
        defaults = _Defaults(image, images.cpu, "::" if is_ipv6 else "0.0.0.0")
    kept = running and _as_it_runs(owner, spec, running, defaults)
    return [settings, kept or _deployment(owner, spec, defaults)]


def _as_it_runs(owner: Owner, spec: Spec, running: Object, defaults: _Defaults) -> Object | None:
    """The Deployment with the defaults that it was made with, if the spec asks for no new process."""
    template = running["spec"]["template"]
    pod = template["spec"]
    image = running["metadata"].get("annotations", {}).get(_DEFAULT_IMAGE) or pod["containers"][0]["image"]
    fetch_image = pod["initContainers"][0]["image"] if pod.get("initContainers") else defaults.fetch_image
    for layout in reversed(_Layout):
        # The first engines can't be closed to all but the gateway, which matters once there are tenants.
        if layout >= _Layout.GATEWAY_ONLY or not spec.tenants:
            kept = _deployment(
                owner, spec, replace(defaults, image=image, fetch_image=fetch_image, layout=layout)
            )
            if template_digest(kept["spec"]["template"]) == template_digest(template):
                return kept
    return None


def _deployment(owner: Owner, spec: Spec, defaults: _Defaults) -> Object:
    runtime, (volumes, mounts) = runtime_of(spec), _storage(owner, spec)
    is_first = defaults.layout is _Layout.FIRST
    live = [
        {"name": name, "valueFrom": {"configMapKeyRef": {"name": owner.child_name(_KNOBS), "key": key}}}
        for name, key in _KEYS.items()
        if not (is_first and name == GATEWAY_ONLY_VARIABLE)
    ]
    # An image without CUDA should fail, and not serve from the CPU while it holds GPUs.
    device = ["--device=cuda"] if runtime.is_ours and spec.resources.gpus and not is_first else []
    container = {
        "image": spec.pod.image or defaults.image,
        "command": [runtime.program],
        "args": runtime.arguments(
            spec, _folder(spec), [f"--host={defaults.host}", f"--port={PORT}", *device]
        ),
        "env": [*live, *_engine_environment(spec)],
        "resources": _resources(spec, asks_for_disk=defaults.layout >= _Layout.DISK_REQUEST),
        "volumeMounts": mounts,
        "startupProbe": probe("/health", period=2, failures=LOAD_SECONDS // 2),
        "readinessProbe": probe("/ready", period=2, failures=2),
    }
    pod = {k: v for k, v in spec.pod.model_dump(exclude_none=True).items() if k in PLACEMENT_FIELDS}
    pod |= {"automountServiceAccountToken": False, "volumes": volumes}
    # vLLM's image supports any user who is in group 0.
    pod["securityContext"] = {} if runtime.is_ours else {"runAsGroup": 0}
    if spec.source.cache_claim_name:
        pod["securityContext"] |= {"fsGroup": USER, "fsGroupChangePolicy": "OnRootMismatch"}
    if is_in_s3(spec.model):
        image = container["image"] if runtime.is_ours else defaults.fetch_image
        pod["initContainers"] = [_fetcher(spec, container | {"image": image})]
    built = deployment(
        owner,
        ENGINE,
        spec.replicas,
        container,
        pod,
        labels=spec.pod.labels,
        annotations=(evictable(volumes) if defaults.layout >= _Layout.DISK_REQUEST else {})
        | (spec.pod.annotations or {}),
        surge=spec.rollout.max_surge,
        unavailable=spec.rollout.max_unavailable,
    )
    built["metadata"]["annotations"] = {_DEFAULT_IMAGE: defaults.image}
    return built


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


def _storage(owner: Owner, spec: Spec) -> tuple[list[Object], list[Object]]:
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
        volumes += [{"name": _PLUGIN, "configMap": {"name": owner.child_name(_KNOBS)}}]
        mounts += [{"name": _PLUGIN, "mountPath": _PLUGIN_MOUNT, "readOnly": True}]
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
    return _by_name([*first, *given, *last])


def _environment(spec: Spec) -> list[Object]:
    variables: list[Object] = []
    if spec.source.cache_claim_name:
        variables += [{"name": "HF_HOME", "value": f"{_CACHE_MOUNT}/huggingface"}]
    if token := spec.source.token_secret_ref:
        variables += [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": token.model_dump()}}]
    variables += [variable.model_dump(exclude_none=True) for variable in spec.pod.env or []]
    return _by_name(variables)


def _by_name(variables: list[Object]) -> list[Object]:
    """The last one wins: the API server refuses to apply a name twice."""
    return list({variable["name"]: variable for variable in variables}.values())


def _fetcher(spec: Spec, engine: Object) -> Object:
    """Only this container holds the store's credentials."""
    s3 = spec.source.s3 or S3Spec()
    settings = [{"name": name, "value": value.replace("$", "$$")} for name, value in s3.variables().items()]
    container = {
        "image": engine["image"],
        "args": ["fetch", "--", spec.model, _folder(spec)],
        "env": _by_name([*settings, *_environment(spec)]),
        "resources": engine["resources"],  # a quota wants them stated, and the pod holds them anyway
        "volumeMounts": engine["volumeMounts"],
    }
    if s3.credentials_secret_name:
        container["envFrom"] = [{"secretRef": {"name": s3.credentials_secret_name}}]
    return hardened("fetch", container)
