"""Reads the Deployments, StatefulSets, LeaderWorkerSets and Pods that run vLLM into drafts."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from setpoint_operator.importing.command import VllmCommand
from setpoint_operator.importing.draft import Draft, Object, told_apart
from setpoint_operator.importing.pod import add_pod, quantities
from setpoint_operator.importing.shell import Variables
from setpoint_operator.importing.storage import Storage
from setpoint_operator.importing.variables import ConfigMaps, add_key, add_variables, expanded, variables_of
from setpoint_operator.manifest import ManifestError
from setpoint_operator.manifest.documents import read_documents
from setpoint_operator.spec.names import GROUP_KIND
from setpoint_vllm.compatibility import KNOWN, OLDEST

_PORT = 8000
_KINDS = ("Deployment", "StatefulSet", GROUP_KIND, "Pod")
# By kind: the fields for the fewest and the most replicas, each with its default.
_SCALERS = {
    "ScaledObject": (("minReplicaCount", 0), ("maxReplicaCount", 100)),
    "HorizontalPodAutoscaler": (("minReplicas", 1), ("maxReplicas", 1)),
}
_VLLMS_OWN = re.compile("vllm(-(openai|cpu|cuda|rocm|gpu|xpu|tpu)(-(cpu|rocm|release|repo|rhel\\d+))*)?")
_BESIDE_VLLM = re.compile("router|proxy|gateway|exporter|bench|operator|client")


@contextmanager
def as_kubernetes_objects() -> Iterator[None]:
    try:
        yield
    except (AttributeError, TypeError, LookupError) as error:
        raise ManifestError(f"it isn't laid out as Kubernetes objects are: {error!r}") from None


def import_workloads(objects: list[Object]) -> list[Draft]:
    with as_kubernetes_objects():
        found = [
            (each, draft)
            for each in objects
            if each.get("kind") in _KINDS
            for draft in _drafts(each, objects)
        ]
        others = [each for each in objects if not any(each is workload for workload, _ in found)]
        names = [f"{each.get('kind')} {each.get('metadata', {}).get('name')}" for each in others]
    if not found:
        raise ManifestError(
            "no Deployment, StatefulSet, LeaderWorkerSet or Pod in it runs `vllm serve` "
            "or vLLM's api_server. Where your own image starts that, give the container its `command`"
        )
    if names:
        why = "keep those that pods refer to; the operator makes a Service, and spec.autoscaling scales"
        found[0][1].leave_out(", ".join(names), why)
    uses = Counter(tuple(draft.metadata.values()) for _, draft in found)
    for index, (_, draft) in enumerate(found):
        if uses[tuple(draft.metadata.values())] > 1:
            draft.metadata["name"] = told_apart(draft.metadata["name"], str(index))
    return [draft for _, draft in found]


def import_command(words: list[str], name: str | None) -> Draft | None:
    if not (command := VllmCommand.find(words, Variables(is_whole=False))):
        return None
    draft, nodes = command.draft(name), command.value_of("--nnodes") or ""
    if nodes.isdecimal() and nodes != "1":
        draft.set("nodes", int(nodes[:9]), "--nnodes")
    command.add_flags(draft)
    add_key({}, command, command.exported, draft)
    add_variables({}, command, draft, keeps_cache=False)
    return draft


def beside(workload: Object, objects: list[Object]) -> list[Object]:
    """Those in its namespace."""
    namespace = (workload.get("metadata") or {}).get("namespace")
    return [each for each in objects if (each.get("metadata") or {}).get("namespace") in (None, namespace)]


def config_maps_in(objects: list[Object]) -> ConfigMaps:
    return {
        each["metadata"]["name"]: each.get("data") or {}
        for each in objects
        if each.get("kind") == "ConfigMap"
    }


def vllm_containers(containers: list[Object], config_maps: ConfigMaps) -> list[Object]:
    """Those whose command can't be read count only if no other is certain, since a sidecar may name vLLM."""
    certain, likely = [], []
    for container in containers:
        is_its_image = not container.get("command") and _VLLMS_OWN.fullmatch(_image_name(container))
        try:
            if is_its_image or command_in(container, variables_of(container, config_maps)):
                certain.append(container)
        except ManifestError:
            if re.search(r"vllm\s+serve|api_server", str(_command_of(container))):
                likely.append(container)
    return certain or likely


def _drafts(workload: Object, objects: list[Object]) -> Iterator[Draft]:
    config_maps = config_maps_in(neighbours := beside(workload, objects))
    template = (
        _leader_of(workload) if workload["kind"] == GROUP_KIND else workload["spec"].get("template", workload)
    )
    containers = template["spec"]["containers"]
    commands = [command_in(each, variables_of(each, config_maps)) for each in containers]
    others = [each for each, command in zip(containers, commands, strict=True) if not command]
    for container, command in zip(containers, commands, strict=True):
        if command:  # each that runs vLLM becomes a deployment of its own
            alone = template | {"spec": template["spec"] | {"containers": [container, *others]}}
            draft = _draft(workload, alone, container, command, config_maps)
            _add_scaler(workload, neighbours, draft)
            yield draft


def _leader_of(groups: Object) -> Object:
    """With the variables that its controller would add."""
    group = groups["spec"]["leaderWorkerTemplate"]
    template: Object = group.get("leaderTemplate") or group["workerTemplate"]
    known = {
        "LWS_GROUP_SIZE": str(group.get("size", 1)),
        "LWS_WORKER_INDEX": "0",
        "LWS_LEADER_ADDRESS": "leader",
    }

    def filled_in(word: object) -> str:
        uses = r"\$(?:\((LWS_\w+)\)|\{(LWS_\w+)(?::?-\w*)?\}|(LWS_\w+))"
        return re.sub(uses, lambda use: known.get(use[1] or use[2] or use[3], use[0]), str(word))

    containers = [
        each | {field: list(map(filled_in, each[field])) for field in ("command", "args") if each.get(field)}
        for each in template["spec"]["containers"]
    ]
    return template | {"spec": template["spec"] | {"containers": containers}}


def _image_name(container: Object) -> str:
    return re.split("[:@]", container.get("image", "").rpartition("/")[2])[0]


def command_in(container: Object, variables: Variables) -> VllmCommand | None:
    return VllmCommand.find([expanded(str(each), variables) for each in _command_of(container)], variables)


def _command_of(container: Object) -> list[object]:
    """An image's entry point is taken for vLLM's only where its name, or that and a --model, says so."""
    name, arguments = _image_name(container), container.get("args") or []
    has_model = any(str(each).partition("=")[0] == "--model" for each in arguments)
    is_vllm = _VLLMS_OWN.fullmatch(name) or ("vllm" in name and has_model and not _BESIDE_VLLM.search(name))
    return [*(container.get("command") or (["vllm", "serve"] if is_vllm and arguments else [])), *arguments]


def _draft(
    workload: Object, template: Object, container: Object, command: VllmCommand, config_maps: ConfigMaps
) -> Draft:
    metadata, variables = workload.get("metadata") or {}, variables_of(container, config_maps).values
    variables |= command.exported
    storage = Storage(template["spec"], container, command, variables)
    if text := storage.config_file(command.value_of("--config") or "", config_maps):
        command = command.with_config(_settings_in(str(text)))
        storage = Storage(template["spec"], container, command, variables)
    folder = command.folder or container.get("workingDir")
    if command.model and not command.model.startswith("/") and folder and storage.is_mounted(folder):
        raise ManifestError(
            f"{command.model} may be a folder in {folder}, or a model on the hub; "
            "give its whole path, or remove the `cd` or workingDir"
        )
    draft = command.draft(metadata.get("name"), model=storage.model_on_a_claim)
    draft.metadata |= {"namespace": metadata["namespace"]} if metadata.get("namespace") else {}
    if workload["spec"].get("replicas") is not None:
        draft.set("replicas", workload["spec"]["replicas"], "replicas")
    if (size := workload["spec"].get("leaderWorkerTemplate", {}).get("size", 1)) != 1:
        draft.set("nodes", size, "size")
    for section, amounts in quantities(container.get("resources") or {}).items():
        draft.set(f"resources.{section}", amounts, f"resources.{section}")
    add_key(container, command, variables, draft)
    command.add_flags(draft)
    _add_image(container.get("image", ""), draft)
    storage.add_mounts(draft)
    add_variables(container, command, draft, keeps_cache=storage.keeps_cache)
    _add_rollout(workload, draft)
    add_pod(template, container, storage, draft)
    storage.check_paths(draft)
    _check_ports(command, draft)
    return draft


def _check_ports(command: VllmCommand, draft: Draft) -> None:
    for sidecar in draft.get("pod.sidecars") or ():
        if any(each["containerPort"] == _PORT for each in sidecar.get("ports", ())):
            draft.wont_start.append(f"container {sidecar['name']} has port {_PORT}, which vLLM now needs")
        elif command.value_of("--port") not in (None, str(_PORT)):
            draft.to_check.append(f"container {sidecar['name']} must now find vLLM on port {_PORT}")


def _settings_in(text: str) -> Object:
    try:
        (settings,) = read_documents(text.encode(), for_cluster=False, last_key_wins=True)
    except ValueError as error:
        raise ManifestError(f"the --config file must be one YAML document: {error}") from None
    if not isinstance(settings, dict):
        raise ManifestError("the --config file must be a mapping")
    return settings


def _add_scaler(workload: Object, objects: list[Object], draft: Draft) -> None:
    for each in objects:
        if (bounds := _SCALERS.get(each.get("kind", ""))) and (
            each["spec"]["scaleTargetRef"]["name"] == workload["metadata"]["name"]
        ):
            fewest, most = (each["spec"].get(*bound) for bound in bounds)
            if draft.set("autoscaling", {"minReplicas": fewest, "maxReplicas": most}, each["kind"]):
                draft.to_check.append(
                    f"autoscaling has the {each['kind']}'s bounds, but scales by load and the SLO"
                )


def _add_image(image: str, draft: Draft) -> None:
    release = re.search(r"vllm[^/]*:v(\d+)\.(\d+)\.\d", image)
    if release and tuple(map(int, release.groups())) < OLDEST:
        why = f"the plugin knows {KNOWN}, so the operator's image will run"
        draft.leave_out(f"image {image}", f"{why}. Check that it has the flags in engine.extraArgs")
    elif image:
        draft.set("pod.image", image, f"image {image}")
        if not release:
            draft.to_check.append(f"pod.image must have `vllm` on its PATH, and only {KNOWN} is tuned")


def _add_rollout(workload: Object, draft: Draft) -> None:
    if workload["kind"] == GROUP_KIND:
        given = (workload["spec"].get("rolloutStrategy") or {}).get("rollingUpdateConfiguration") or {}
        paces = {"maxSurge": given.get("maxSurge", 0), "maxUnavailable": given.get("maxUnavailable", 1)}
        draft.set("rollout", paces, "rolloutStrategy")
    strategy = workload["spec"].get("strategy") or {}
    recreate = {"maxSurge": 0, "maxUnavailable": "100%"} if strategy.get("type") == "Recreate" else None
    if rollout := recreate or strategy.get("rollingUpdate"):
        draft.set("rollout", {"maxSurge": "25%", "maxUnavailable": "25%"} | rollout, "strategy")
