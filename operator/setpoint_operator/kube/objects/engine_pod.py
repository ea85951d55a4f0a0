"""The pod of an engine, or of its check. Nothing that changes live enters it."""

import re

from setpoint_engine.core.wire import COMMIT_VARIABLE, GATEWAY_ONLY_VARIABLE, KNOBS_VARIABLE
from setpoint_operator.control.workloads import LOAD_SECONDS
from setpoint_operator.digests import digest_of
from setpoint_operator.kube.objects.common import (
    CHECK,
    ENGINE,
    PORT,
    USER,
    Expanded,
    Object,
    Owner,
    by_name,
    hardened,
    placement,
    probe,
    restricted,
)
from setpoint_operator.runtimes import runtime_of
from setpoint_operator.runtimes.interface import PodFolders, PodNeeds
from setpoint_operator.runtimes.plugin import ARCHIVE
from setpoint_operator.spec import Spec
from setpoint_operator.spec.pod.containers import Container
from setpoint_operator.spec.source import S3Spec, claim_of, download_name, is_in_s3
from setpoint_operator.spec.units import amount

SETTINGS_KEYS = {KNOBS_VARIABLE: "knobs.json", GATEWAY_ONLY_VARIABLE: "gateway-only"}
PIN_PREFIX, FETCH = "commit-", "fetch"
_PLUGIN = "plugin"
_CHECK_REQUESTS = {"cpu": "100m", "memory": "1Gi"}
_SCRATCH, _MODEL_MOUNT, _CACHE_MOUNT, _PLUGIN_MOUNT = "/scratch", "/model", "/cache", "/plugin"
_FOR_ACCELERATORS = re.compile(
    "gpu|(?<![a-z])tpu|accelerator|nvidia|amd.com|neuron|habana|instance-type", re.IGNORECASE
)
_CORES = "2"
_DISK = "ephemeral-storage"
_DOWNLOAD_ON_A_CPU, _DOWNLOAD_ON_A_GPU = "5Gi", "20Gi"  # about a 2B and an 8B model, in 16 bits


def engine_pod(owner: Owner, spec: Spec, needs: PodNeeds, settings: str) -> tuple[Object, Object]:
    """The container, and the pod around it. `settings` is the component whose ConfigMap it starts from."""
    runtime, keys = runtime_of(spec), dict(SETTINGS_KEYS)
    flags, flagged = [f"--host={needs.host}", f"--port={PORT}", *needs.flags], spec
    if runtime.can_pin(spec):
        keys[COMMIT_VARIABLE] = pin_key(spec)
        if needs.commit_flag:
            flags.append(Expanded(f"{needs.commit_flag}=$({COMMIT_VARIABLE})"))
            flagged = unpinned(spec)
    live = [
        {"name": name, "valueFrom": {"configMapKeyRef": {"name": owner.child_name(settings), "key": key}}}
        for name, key in keys.items()
    ]
    container = {
        "command": [runtime.program],
        "args": runtime.arguments(flagged, model_folder(spec), flags),
        "env": [*live, *_engine_environment(spec)],
        "resources": _resources(spec, needs),
    }
    return _pod(owner, spec, needs, settings, container)


def check_pod(owner: Owner, spec: Spec, needs: PodNeeds) -> tuple[Object, Object]:
    """With the engines' image, identity and volumes, and no GPU. It is ready once it has passed."""
    runtime = runtime_of(spec)
    limits = {name: each for name, each in spec.resources.limits.items() if name in _CHECK_REQUESTS}
    requests = {name: min(each, limits.get(name, each), key=amount) for name, each in _CHECK_REQUESTS.items()}
    if is_in_s3(spec.model):  # it is fetched whole
        requests |= {
            name: each for name, each in _resources(spec, needs).get("requests", {}).items() if name == _DISK
        }
    container = {
        "command": [runtime.check_program],
        "args": runtime.check_arguments(spec, model_folder(spec), [f"--host={needs.host}", f"--port={PORT}"]),
        "env": _engine_environment(spec),
        "resources": {"requests": requests} | ({"limits": limits} if limits else {}),
    }
    container, pod = _pod(owner, spec, needs, CHECK, container)
    pod.pop("topologySpreadConstraints", None)
    nodes = {name: each for name, each in pod.pop("affinity", {}).items() if name == "nodeAffinity"}
    # On an engine's node its image is already pulled, and a ReadWriteOnce claim can be mounted.
    engines = {
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {"matchLabels": owner.labels(ENGINE)},
    }
    near: Object = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": engines}]
    }
    if spec.resources.has_accelerator:  # clusters keep a pod with none off such nodes, or refuse it
        nodes = {} if _FOR_ACCELERATORS.search(str(nodes)) else nodes
        pod["nodeSelector"] = {
            key: each
            for key, each in pod.get("nodeSelector", {}).items()
            if not _FOR_ACCELERATORS.search(f"{key}={each}")
        }
        if any("persistentVolumeClaim" in each for each in pod["volumes"]):
            near = {"requiredDuringSchedulingIgnoredDuringExecution": [engines]}
        else:
            pod.pop("runtimeClassName", None)
            pod["tolerations"] = [
                each for each in pod.get("tolerations", ()) if not _FOR_ACCELERATORS.search(str(each))
            ]
    pod["affinity"] = nodes | {"podAffinity": near}
    return container, {name: each for name, each in pod.items() if each not in ([], {})}


def pin_key(spec: Spec) -> str:
    """One for each model, so that an engine never starts with another's commit."""
    return PIN_PREFIX + digest_of([spec.model, spec.source.revision])


def unpinned(spec: Spec) -> Spec:
    return spec.model_copy(update={"source": spec.source.model_copy(update={"revision": None})})


def _pod(
    owner: Owner, spec: Spec, needs: PodNeeds, settings: str, container: Object
) -> tuple[Object, Object]:
    """All that an engine and its check have in common: the whole container, and the pod around it."""
    volumes, mounts = _storage(owner, spec, needs, settings)
    container = container | {
        "image": spec.pod.image or needs.image,
        "volumeMounts": mounts,
        "startupProbe": probe("/health", period=2, failures=LOAD_SECONDS // 2),
        "readinessProbe": probe("/ready", period=2, failures=2),
    }
    pod = placement(owner, ENGINE, spec.pod)
    pod |= {"automountServiceAccountToken": False, "volumes": volumes}
    pod["securityContext"] = dict(needs.security)
    if spec.source.cache_claim_name:
        pod["securityContext"] |= {"fsGroup": USER, "fsGroupChangePolicy": "OnRootMismatch"}
    image = needs.fetch_image or container["image"]
    before = [
        *([_fetcher(spec, container | {"image": image})] if is_in_s3(spec.model) else ()),
        *map(_users_container, spec.pod.init_containers or ()),
        *(_users_container(each) | {"restartPolicy": "Always"} for each in spec.pod.sidecars or ()),
    ]
    return container, pod | ({"initContainers": before} if before else {})


def _users_container(given: Container) -> Object:
    container = given.model_dump(exclude_none=True)
    if given.env:
        container["env"] = by_name(container["env"])
    if given.resources:
        container["resources"] = given.resources.model_dump(exclude_defaults=True)
    return container | {
        "securityContext": restricted(container.get("securityContext", {})),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _resources(spec: Spec, needs: PodNeeds) -> Object:
    """A pod that asks for nothing gets one thread on any node, and is the first to be evicted."""
    defaults = {"cpu": _CORES, "memory": needs.memory}
    if not (claim_of(spec.model) or spec.model.startswith("/") or spec.source.cache_claim_name):
        defaults[_DISK] = _DOWNLOAD_ON_A_GPU if spec.resources.has_accelerator else _DOWNLOAD_ON_A_CPU
    requests = {name: each for name, each in defaults.items() if name not in spec.resources.limits}
    resources = spec.resources.model_dump() | {"requests": requests | spec.resources.requests}
    return {name: each for name, each in resources.items() if each}


def model_folder(spec: Spec) -> str | None:
    if claim := claim_of(spec.model):
        return f"{_MODEL_MOUNT}/{claim.folder}"
    if is_in_s3(spec.model):
        root = _CACHE_MOUNT if spec.source.cache_claim_name else _SCRATCH
        return f"{root}/{download_name(spec.model, spec.source)}"
    return None


def _storage(owner: Owner, spec: Spec, needs: PodNeeds, settings: str) -> tuple[list[Object], list[Object]]:
    volumes: list[Object] = []
    mounts: list[Object] = []
    if needs.writes_tmp and not spec.model.startswith("/tmp/"):
        mounts += [{"name": "scratch", "mountPath": "/tmp"}]
    if claim := claim_of(spec.model):
        volumes += [{"name": "model", "persistentVolumeClaim": {"claimName": claim.name, "readOnly": True}}]
        mounts += [{"name": "model", "mountPath": _MODEL_MOUNT, "readOnly": True}]
    if cache := spec.source.cache_claim_name:
        volumes += [{"name": "cache", "persistentVolumeClaim": {"claimName": cache}}]
        mounts += [{"name": "cache", "mountPath": _CACHE_MOUNT}]
    # Processes talk through shared memory, and a pod gets only 64 MB.
    if needs.shared_memory:
        volumes += [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
        mounts += [{"name": "shm", "mountPath": "/dev/shm"}]
    if runtime_of(spec).needs_plugin:
        volumes += [{"name": _PLUGIN, "configMap": {"name": owner.child_name(settings)}}]
        mounts += [{"name": _PLUGIN, "mountPath": _PLUGIN_MOUNT, "readOnly": True}]
    volumes += [each.model_dump(exclude_none=True) for each in spec.pod.volumes or ()]
    mounts += [each.model_dump(exclude_none=True) for each in spec.pod.volume_mounts or ()]
    return volumes, list({each["mountPath"]: each for each in mounts}.values())  # theirs wins


def _engine_environment(spec: Spec) -> list[Object]:
    runtime = runtime_of(spec)
    folders = PodFolders(_SCRATCH, _CACHE_MOUNT if spec.source.cache_claim_name else None)
    environment, given = runtime.environment(spec, folders), _environment(spec)
    defaults, fixed = environment.defaults, dict(environment.fixed)
    if runtime.needs_plugin:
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
        "args": ["fetch", "--", spec.model, model_folder(spec)],
        "env": by_name([*settings, *_environment(spec)]),
        "resources": engine["resources"],  # a quota wants them stated, and the pod holds them anyway
        "volumeMounts": engine["volumeMounts"],
    }
    sources = [each.model_dump(exclude_none=True) for each in spec.pod.env_from or ()]
    sources += [{"secretRef": {"name": name}} for name in filter(None, [s3.credentials_secret_name])]
    return hardened(FETCH, container | ({"envFrom": sources} if sources else {}))
