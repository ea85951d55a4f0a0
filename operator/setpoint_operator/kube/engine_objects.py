"""The engines' objects. Nothing that changes live enters the pod template.

A given spec must keep giving the same template from release to release, or an upgrade of the operator
would roll every engine. tests/fixtures/ holds released templates to check that against.
"""

from setpoint_engine.core.knobs import Knobs
from setpoint_operator.kube.objects import (
    ENGINE,
    PORT,
    USER,
    Object,
    Owner,
    deployment,
    hardened,
    probe,
    template_digest,
)
from setpoint_operator.source import S3Spec, claim_of, download_name, is_in_s3
from setpoint_operator.spec import GROUP, Spec
from setpoint_operator.workloads import (
    GATEWAY_ONLY_VARIABLE,
    KNOBS_VARIABLE,
    engine_arguments,
    live_variables,
)

_KNOBS = "knobs"
_KEYS = {KNOBS_VARIABLE: "knobs.json", GATEWAY_ONLY_VARIABLE: "gateway-only"}
_LOAD_SECONDS = 3600
_DEFAULT_IMAGE = f"{GROUP}/default-image"
_MODEL_MOUNT, _CACHE_MOUNT = "/model", "/cache"
_PASSED_ON = {
    "image_pull_secrets",
    "node_selector",
    "tolerations",
    "affinity",
    "priority_class_name",
    "runtime_class_name",
    "service_account_name",
}


def engine_objects(
    owner: Owner, spec: Spec, knobs: Knobs, image: str, running: Object | None = None
) -> list[Object]:
    """`image` is the operator's default. Engines that are `running` take it up only with their next roll."""
    data = {_KEYS[name]: value for name, value in live_variables(spec, knobs).items()}
    return [
        owner.child("ConfigMap", _KNOBS, data=data),
        (running and _as_it_runs(owner, spec, running))
        or _deployment(owner, spec, image, is_first_release=False),
    ]


def _as_it_runs(owner: Owner, spec: Spec, running: Object) -> Object | None:
    """The Deployment with the defaults that it was made with, if the spec asks for no new process."""
    template = running["spec"]["template"]
    image = running["metadata"].get("annotations", {}).get(_DEFAULT_IMAGE)
    # Engines from 0.1.0 can't be closed to all but the gateway, which matters only once there are tenants.
    for is_first_release in (False,) if spec.tenants else (False, True):
        kept = _deployment(
            owner,
            spec,
            image or template["spec"]["containers"][0]["image"],
            is_first_release=is_first_release,
        )
        if template_digest(kept["spec"]["template"]) == template_digest(template):
            return kept
    return None


def _deployment(owner: Owner, spec: Spec, default_image: str, *, is_first_release: bool) -> Object:
    image, (volumes, mounts) = spec.pod.image or default_image, _storage(spec)
    live = [
        {"name": name, "valueFrom": {"configMapKeyRef": {"name": owner.child_name(_KNOBS), "key": key}}}
        for name, key in _KEYS.items()
        if not (is_first_release and name == GATEWAY_ONLY_VARIABLE)
    ]
    # An image without CUDA should fail, and not serve from the CPU while it holds GPUs.
    device = ["--device=cuda"] if spec.resources.gpus and not is_first_release else []
    container = {
        "image": image,
        "args": [
            "serve",
            "--host=0.0.0.0",
            f"--port={PORT}",
            *device,
            *engine_arguments(spec, _folder(spec)),
        ],
        "env": [*live, *_environment(spec)],
        "resources": spec.resources.model_dump(exclude_defaults=True),
        "volumeMounts": mounts,
        "startupProbe": probe("/health", period=2, failures=_LOAD_SECONDS // 2),
        "readinessProbe": probe("/ready", period=2, failures=2),
    }
    pod = spec.pod.model_dump(include=_PASSED_ON, exclude_none=True)
    pod |= {"automountServiceAccountToken": False, "volumes": volumes}
    if spec.source.cache_claim_name:
        pod["securityContext"] = {"fsGroup": USER, "fsGroupChangePolicy": "OnRootMismatch"}
    if is_in_s3(spec.model):
        pod["initContainers"] = [_fetcher(spec, container)]
    built = deployment(
        owner,
        ENGINE,
        spec.replicas,
        container,
        pod,
        labels=spec.pod.labels,
        annotations=spec.pod.annotations,
        surge=spec.rollout.max_surge,
        unavailable=spec.rollout.max_unavailable,
    )
    built["metadata"]["annotations"] = {_DEFAULT_IMAGE: default_image}
    return built


def _folder(spec: Spec) -> str | None:
    if claim := claim_of(spec.model):
        return f"{_MODEL_MOUNT}/{claim.folder}"
    if is_in_s3(spec.model):
        root = _CACHE_MOUNT if spec.source.cache_claim_name else "/scratch"
        return f"{root}/{download_name(spec.model, spec.source)}"
    return None


def _storage(spec: Spec) -> tuple[list[Object], list[Object]]:
    volumes: list[Object] = []
    mounts: list[Object] = []
    if claim := claim_of(spec.model):
        volumes += [{"name": "model", "persistentVolumeClaim": {"claimName": claim.name, "readOnly": True}}]
        mounts += [{"name": "model", "mountPath": _MODEL_MOUNT, "readOnly": True}]
    if cache := spec.source.cache_claim_name:
        volumes += [{"name": "cache", "persistentVolumeClaim": {"claimName": cache}}]
        mounts += [{"name": "cache", "mountPath": _CACHE_MOUNT}]
    if spec.engine.tensor_parallel_size > 1:  # ranks talk through shared memory, and a pod gets only 64 MB
        volumes += [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
        mounts += [{"name": "shm", "mountPath": "/dev/shm"}]
    return volumes, mounts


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
