"""Finds the pods that an LLMTuner points at. It only reads them, and what selects them."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from setpoint_gateway.config import pod_url
from setpoint_operator.control.backend import StalledError
from setpoint_operator.control.workloads import Member
from setpoint_operator.importing.attaching import SECRET_SUFFIX, VOLUME
from setpoint_operator.importing.command import VllmCommand
from setpoint_operator.importing.variables import variables_of
from setpoint_operator.importing.workload import command_in, vllm_containers
from setpoint_operator.kube.client.api import Api, ApiError, path_of
from setpoint_operator.kube.objects.common import Object
from setpoint_operator.kube.sync import pods
from setpoint_operator.manifest import ManifestError
from setpoint_operator.spec.names import GROUP_API_VERSION, GROUP_KIND
from setpoint_operator.spec.tuner import TargetRef

_VERSIONS = {GROUP_KIND: GROUP_API_VERSION, "InferencePool": "inference.networking.k8s.io/v1"}
_GROUP_LABEL, _WORKER_LABEL = "leaderworkerset.sigs.k8s.io/name", "leaderworkerset.sigs.k8s.io/worker-index"
_GROUP_INDEX_LABEL = "leaderworkerset.sigs.k8s.io/group-index"
_VLLM_PORT, _ROUTER_METRICS_PORT, _MOST_ROUTERS = 8000, 9090, 16
_OPERATORS = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}


@dataclass(frozen=True)
class Found:
    engines: Sequence[Member]
    routers: Sequence[str]
    engines_per_replica: int
    replicas: int | None


async def find(api: Api, namespace: str, tuner: str, reference: TargetRef) -> Found:
    version, named = (
        reference.api_version or _VERSIONS.get(reference.kind, "apps/v1"),
        f"{reference.kind} {reference.name}",
    )
    try:
        target = await api.get(path_of(version, reference.kind, namespace, reference.name))
    except ApiError as error:
        if error.status != 403:
            raise
        raise StalledError("TargetUnreadable", f"The operator may not read {named}: {error}") from None
    if not target:
        raise StalledError("TargetMissing", f"There is no {named} of {version} in this namespace.")
    spec = target["spec"]
    selector = {_GROUP_LABEL: reference.name} if reference.kind == GROUP_KIND else spec.get("selector")
    # Several are data-parallel ranks. A lone one may be a sidecar's, which stands in front of vLLM.
    ports = [each["number"] for each in spec.get("targetPorts", ())]
    ports = ports if ports[1:] else []
    by_replica = defaultdict[str, list[Member]](list)
    for pod in await _pods(api, namespace, selector):
        by_replica[_replica_of(pod)] += _engines_in(pod, tuner, ports)
    engines = [engine for each in by_replica.values() for engine in each]
    per_replica = max([1, *map(len, by_replica.values())])
    return Found(engines, await _routers(api, namespace, spec), per_replica, spec.get("replicas"))


def _replica_of(pod: Object) -> str:
    labels = pod["metadata"].get("labels", {})
    is_grouped = _GROUP_INDEX_LABEL in labels
    return (
        f"{labels.get(_GROUP_LABEL)}/{labels[_GROUP_INDEX_LABEL]}"
        if is_grouped
        else str(pod["metadata"]["name"])
    )


async def _pods(api: Api, namespace: str, selector: Object | None) -> list[Object]:
    """A selector is a Deployment's, or a Service's plain labels."""
    if not selector:
        return []
    is_plain = not selector.keys() & {"matchLabels", "matchExpressions"}
    terms = [
        f"{key}={value}" for key, value in (selector if is_plain else selector.get("matchLabels", {})).items()
    ]
    for each in selector.get("matchExpressions", ()):
        terms.append(_OPERATORS[each["operator"]].format(each["key"], ",".join(each.get("values", ()))))
    listed = [pod async for pod in api.each(path_of("v1", "Pod", namespace), ",".join(terms))]
    return [pod for pod in listed if not pods.is_leaving(pod)]


def _engines_in(pod: Object, tuner: str, ports: Sequence[int]) -> list[Member]:
    """The token goes only to a pod that has it already."""
    name, address, is_ready = pod["metadata"]["name"], pod["status"].get("podIP"), pods.is_ready(pod)
    containers = [
        (each, _command_of(each))
        for each in pod["spec"]["containers"]
        if any(mount["name"] == VOLUME for mount in each.get("volumeMounts", ()))
    ]
    is_worker = pod["metadata"].get("labels", {}).get(_WORKER_LABEL, "0") != "0"
    if is_worker and not any(map(_serves_http, [each for each, _ in containers] or _vllms_in(pod))):
        return []
    secrets = (each.get("secret", {}) for each in pod["spec"].get("volumes", ()) if each["name"] == VOLUME)
    whose = next((each.get("secretName", "") for each in secrets), "").removesuffix(SECRET_SUFFIX)
    if not (whose and containers):
        return [
            Member(name, None, is_ready, problem="it has no plugin; apply the patch from `setpoint attach`")
        ]
    if whose != tuner:
        why = f"its patch is for LLMTuner {whose}; remove one of the two tuners, or patch it again"
        return [Member(name, None, is_ready, problem=why)]
    numbers = ports or [_port_of(*each) for each in containers]
    return [
        Member(f"{name}:{port}" if numbers[1:] else name, address and pod_url(address, port), is_ready)
        for port in numbers
    ]


def _vllms_in(pod: Object) -> list[Object]:
    return vllm_containers(pod["spec"]["containers"], {})


def _serves_http(container: Object) -> bool:
    return "httpGet" in container.get("readinessProbe", {})


def _command_of(container: Object) -> VllmCommand | None:
    with suppress(ManifestError):
        return command_in(container, variables_of(container, {}))
    return None


def _port_of(container: Object, command: VllmCommand | None) -> int:
    flagged = (command and command.value_of("--port")) or ""
    if flagged.isdecimal():
        return int(flagged[:5])
    declared = container.get("ports", ())
    by_name = {each.get("name"): each["containerPort"] for each in declared}
    probed = container.get("readinessProbe", {}).get("httpGet", {}).get("port")
    numbers = [each["containerPort"] for each in declared]
    likely = [
        probed if isinstance(probed, int) else probed and by_name.get(probed),
        by_name.get("http"),
        _VLLM_PORT in numbers and _VLLM_PORT,
        *numbers,
    ]
    return int(next(filter(None, likely), _VLLM_PORT))


async def _routers(api: Api, namespace: str, spec: Object) -> list[str]:
    """Where an InferencePool's endpoint pickers serve their metrics."""
    picker = spec.get("endpointPickerRef") or spec.get("extensionRef")
    service = picker and await api.get(path_of("v1", "Service", namespace, picker["name"]))
    found = []
    for pod in await _pods(api, namespace, service["spec"].get("selector")) if service else ():
        ports = (port for each in pod["spec"]["containers"] for port in each.get("ports", ()))
        port = next(
            (each["containerPort"] for each in ports if each.get("name") == "metrics"), _ROUTER_METRICS_PORT
        )
        if pods.is_ready(pod) and not pod["spec"].get("hostNetwork"):
            found.append(f"{pod_url(pod['status']['podIP'], port)}/metrics")
    return found[:_MOST_ROUTERS]
