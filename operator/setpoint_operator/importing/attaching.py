"""The patch that adds the plugin to someone else's workload, and its LLMTuner. Pure.

The patch has a volume, a mount and variables, which all merge by name. It leaves the command alone, so a
chart can go on changing that.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from setpoint_engine.core.wire import ADMIN_TOKEN_FILE_VARIABLE
from setpoint_operator.importing.draft import Object, as_name
from setpoint_operator.importing.shell import UNKNOWN
from setpoint_operator.importing.variables import ConfigMaps, variables_of
from setpoint_operator.importing.workload import (
    as_kubernetes_objects,
    beside,
    command_in,
    config_maps_in,
    vllm_containers,
)
from setpoint_operator.manifest import ManifestError
from setpoint_operator.runtimes.plugin import ARCHIVE, attaching_variables
from setpoint_operator.spec.alternatives import laid_over
from setpoint_operator.spec.names import API_VERSION, GROUP_KIND, TUNER_KIND

VOLUME, TOKEN_KEY, SECRET_SUFFIX = "setpoint", "token", "-setpoint"
_MOUNT, _INHERITED = "/setpoint", "$(PYTHONPATH)"
_KINDS = ("Deployment", "StatefulSet", GROUP_KIND)


@dataclass(frozen=True)
class Attachment:
    patch: Object
    tuner: Object


def attachments(
    objects: list[Object], slo: Mapping[str, str], name: str | None = None, container: str | None = None
) -> list[Attachment]:
    """One for each workload that runs vLLM, or that has a `container` of that name."""
    with as_kubernetes_objects():
        workloads = [
            each
            for each in objects
            if each.get("kind") in _KINDS
            and any(
                _chosen(pod, container, config_maps_in(beside(each, objects))) for pod in _pods(each).values()
            )
        ]
        if not workloads:
            raise ManifestError(
                f"no Deployment, StatefulSet or {GROUP_KIND} in it "
                + (
                    f"has a container named {container}"
                    if container
                    else "is seen to run vLLM; give --container"
                )
            )
        if name and workloads[1:]:
            raise ManifestError(f"--name is for one workload, and it has {len(workloads)}")
        found = []
        for workload in workloads:
            neighbours = beside(workload, objects)
            target = _pool_of(workload, workloads, neighbours) or workload
            tuner = _tuner(target, workload, name or as_name(workload["metadata"]["name"]), slo)
            secret = tuner["metadata"]["name"] + SECRET_SUFFIX
            found.append(Attachment(_patch(workload, secret, container, config_maps_in(neighbours)), tuner))
        return found


def _pods(workload: Object) -> dict[str, Object]:
    """Its templates, by their fields' names."""
    holder = workload["spec"]["leaderWorkerTemplate"] if workload["kind"] == GROUP_KIND else workload["spec"]
    return {name: holder[name] for name in ("template", "leaderTemplate", "workerTemplate") if name in holder}


def _chosen(template: Object, name: str | None, config_maps: ConfigMaps) -> list[Object]:
    containers = template["spec"]["containers"]
    return [e for e in containers if e["name"] == name] if name else vllm_containers(containers, config_maps)


def _pool_of(workload: Object, workloads: Sequence[Object], objects: list[Object]) -> Object | None:
    """An InferencePool of these pods alone. Through it, the tuner finds the router's metrics."""

    def selects(pool: Object, each: Object) -> bool:
        wanted = pool["spec"].get("selector", {}).get("matchLabels", {})
        labels = (pod.get("metadata", {}).get("labels", {}) for pod in _pods(each).values())
        return bool(wanted) and any(wanted.items() <= theirs.items() for theirs in labels)

    pools = (each for each in objects if each.get("kind") == "InferencePool")
    return next((pool for pool in pools if [e for e in workloads if selects(pool, e)] == [workload]), None)


def _tuner(target: Object, workload: Object, name: str, slo: Mapping[str, str]) -> Object:
    reference = {"kind": target["kind"], "name": target["metadata"]["name"]}
    spec = {"targetRef": reference, "slo": dict(slo), "tuning": {"mode": "Recommend"}}
    return {
        "apiVersion": API_VERSION,
        "kind": TUNER_KIND,
        "metadata": _named(workload) | {"name": name},
        "spec": spec,
    }


def _named(obj: Object) -> Object:
    return {key: obj["metadata"][key] for key in ("name", "namespace") if obj["metadata"].get(key)}


def _patch(workload: Object, secret: str, container: str | None, config_maps: ConfigMaps) -> Object:
    is_custom = workload["kind"] == GROUP_KIND
    # It is optional, so that pods start as they used to once the LLMTuner, which owns it, has gone.
    volume = {"name": VOLUME, "secret": {"secretName": secret, "optional": True}}
    pods = {}
    for field, template in _pods(workload).items():
        additions = [_additions(each, config_maps) for each in _chosen(template, container, config_maps)]
        if additions:
            changes = {"containers": additions, "volumes": [volume]}
            pods[field] = {"spec": _in_full(template["spec"], changes) if is_custom else changes}
    # These can't change, and kubectl refuses an object without them.
    required = {
        name: workload["spec"][name] for name in ("selector", "serviceName") if name in workload["spec"]
    }
    spec = {"leaderWorkerTemplate": pods} if is_custom else required | pods
    return {
        "apiVersion": workload["apiVersion"],
        "kind": workload["kind"],
        "metadata": _named(workload),
        "spec": spec,
    }


def _additions(container: Object, config_maps: ConfigMaps) -> Object:
    known = variables_of(container, config_maps)
    # The kubelet fills that in from envFrom. If it isn't there, it stays as a folder that doesn't exist.
    theirs = ({} if known.is_whole else {"PYTHONPATH": _INHERITED}) | {
        name: value.replace(f"{UNKNOWN}PYTHONPATH:", f"{_INHERITED}:") for name, value in known.values.items()
    }
    variables = attaching_variables(f"{_MOUNT}/{ARCHIVE}", theirs)
    written = {each["name"]: each for each in container.get("env") or ()}
    for name, value in variables.items():
        if UNKNOWN in value or "valueFrom" in written.get(name, {}):
            raise ManifestError(
                f"container {container['name']} must give {name} a plain value, for the patch to add to"
            )
    variables[ADMIN_TOKEN_FILE_VARIABLE] = f"{_MOUNT}/{TOKEN_KEY}"
    env = [{"name": name, "value": value} for name, value in variables.items()]
    _check_script_keeps_them(container | {"env": [*written.values(), *env]}, config_maps)
    return {
        "name": container["name"],
        "env": env,
        "volumeMounts": [{"name": VOLUME, "mountPath": _MOUNT, "readOnly": True}],
    }


def _check_script_keeps_them(patched: Object, config_maps: ConfigMaps) -> None:
    try:
        command = command_in(patched, variables_of(patched, config_maps))
    except ManifestError:  # status will say if the plugin didn't load
        return
    exported = command.exported if command else {}
    for name, needed in attaching_variables(f"{_MOUNT}/{ARCHIVE}", exported).items():
        ours = re.split("[:,]", needed)
        if name in exported and UNKNOWN not in needed and set(ours) - set(re.split("[:,]", exported[name])):
            raise ManifestError(
                f"container {patched['name']}'s script sets {name}, which would keep the plugin out."
                " Move it to the container's env, for the patch to add to"
            )


def _in_full(theirs: Object, changes: Object) -> Object:
    """Neither kubectl nor Kustomize merges the lists of a custom resource. They replace them."""

    def merged(items: list[Object], ours: list[Object]) -> list[Object]:
        by_name = {each["name"]: each for each in ours}
        kept = [laid_over(e, _in_full(e, by_name[e["name"]])) if e["name"] in by_name else e for e in items]
        return kept + [each for each in ours if each["name"] not in {item["name"] for item in items}]

    return {
        key: merged(theirs.get(key) or [], each) if isinstance(each, list) else each
        for key, each in changes.items()
    }
