"""Reads the Deployments, StatefulSets and Pods that run vLLM into drafts."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from setpoint_operator.importing.command import VllmCommand
from setpoint_operator.importing.draft import Draft
from setpoint_operator.manifest import ManifestError
from setpoint_operator.spec.pod import PLACEMENT_FIELDS
from setpoint_vllm.compatibility import KNOWN, OLDEST

Object = dict[str, Any]

_KINDS = ("Deployment", "StatefulSet", "Pod")
_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE")
_VARIABLES_LEFT_OUT = {
    "VLLM_API_KEY": "set spec.tenants",
    **dict.fromkeys(
        ("HOME", *_CACHE_VARIABLES), "pods have their own folders; spec.source.cacheClaimName keeps one"
    ),
}
# What is read, what the operator does in its own way, and what the API server fills in.
_POD_FIELDS = {"containers", "volumes", "restartPolicy", "enableServiceLinks", "dnsPolicy", "schedulerName"}
_POD_FIELDS |= {"terminationGracePeriodSeconds", "automountServiceAccountToken", "serviceAccount"}
_CONTAINER_FIELDS = {"name", "image", "command", "args", "env", "resources", "volumeMounts", "ports"}
_CONTAINER_FIELDS |= {"livenessProbe", "readinessProbe", "startupProbe", "imagePullPolicy"}
_CONTAINER_FIELDS |= {"terminationMessagePath", "terminationMessagePolicy"}


def import_workloads(objects: list[Object]) -> list[Draft]:
    try:
        found = [(each, draft) for each in objects if each.get("kind") in _KINDS for draft in _drafts(each)]
        others = [each for each in objects if not any(each is workload for workload, _ in found)]
        names = [f"{each.get('kind')} {each.get('metadata', {}).get('name')}" for each in others]
    except (AttributeError, TypeError, LookupError) as error:
        raise ManifestError(f"it isn't laid out as Kubernetes objects are: {error!r}") from None
    if not found:
        raise ManifestError("no Deployment, StatefulSet or Pod in it runs `vllm serve` or vLLM's api_server")
    if names:
        why = "keep those that pods refer to; the operator makes a Service, and spec.autoscaling scales"
        found[0][1].leave_out(", ".join(names), why)
    return [draft for _, draft in found]


def _drafts(workload: Object) -> Iterator[Draft]:
    template = workload if workload["kind"] == "Pod" else workload["spec"]["template"]
    for container in template["spec"]["containers"]:
        if command := VllmCommand.find(_command_of(container)):
            yield _draft(workload, template, container, command)
            return


def _command_of(container: Object) -> list[str]:
    """With the variables that the kubelet, or a shell, would put in."""
    known = {each["name"]: str(each["value"]) for each in container.get("env") or () if "value" in each}
    entry_point = ["vllm", "serve"] if "vllm" in container.get("image", "") and container.get("args") else []
    words = [*(container.get("command") or entry_point), *(container.get("args") or ())]

    def value(use: re.Match[str]) -> str:
        return known.get(use[1] or use[2] or use[4], use[0] if use[3] is None else use[3])

    return [re.sub(r"\$(?:\((\w+)\)|\{(\w+)(?::-([^}]*))?\}|(\w+))", value, str(word)) for word in words]


def _draft(workload: Object, template: Object, container: Object, command: VllmCommand) -> Draft:
    metadata, pod = workload.get("metadata") or {}, template["spec"]
    if command.model and "$" in command.model:
        raise ManifestError(f"the model is {command.model}, a variable whose value isn't in the file")
    mounts = _mounts(pod, container)
    model, claimed = _model_on_a_claim(command.model or "", mounts)
    draft = command.draft(metadata.get("name"), model=model)
    draft.metadata |= {"namespace": metadata["namespace"]} if metadata.get("namespace") else {}
    if workload["spec"].get("replicas") is not None:
        draft.set("replicas", workload["spec"]["replicas"], "replicas")
    for section in ("requests", "limits"):
        if quantities := (container.get("resources") or {}).get(section):
            draft.set(
                f"resources.{section}", {k: str(v) for k, v in quantities.items()}, f"resources.{section}"
            )
    command.add_flags(draft)
    _add_image(container.get("image", ""), draft)
    _add_variables(container, draft)
    _add_mounts({path: each for path, each in mounts.items() if path != claimed}, container, draft)
    _add_rollout(workload["spec"].get("strategy") or {}, draft)
    _add_pod(template, container, draft)
    return draft


def _add_image(image: str, draft: Draft) -> None:
    release = re.search(r"vllm[^/]*:v(\d+)\.(\d+)\.\d", image)
    if release and tuple(map(int, release.groups())) < OLDEST:
        why = f"the plugin knows {KNOWN}, so the operator's image will run"
        draft.leave_out(f"image {image}", f"{why}. Check that it has the flags in engine.extraArgs")
    elif image:
        draft.set("pod.image", image, f"image {image}")
        if not release:
            draft.to_check.append(f"pod.image must have `vllm` on its PATH, and only {KNOWN} is tuned")


def _add_variables(container: Object, draft: Draft) -> None:
    for variable in container.get("env") or ():
        name, secret = variable["name"], (variable.get("valueFrom") or {}).get("secretKeyRef")
        if why := _VARIABLES_LEFT_OUT.get(name):
            draft.leave_out(f"env {name}", why)
        elif name in _TOKEN_VARIABLES and secret and not secret.get("optional"):
            draft.set("source.tokenSecretRef", {"name": secret["name"], "key": secret["key"]}, f"env {name}")
        else:
            draft.extend("pod.env", [variable], f"env {name}")


def _mounts(pod: Object, container: Object) -> dict[str, Object]:
    """Each mount together with its volume, by path."""
    volumes = {each["name"]: each for each in pod.get("volumes") or ()}
    return {
        each["mountPath"]: volumes.get(each["name"], {}) | each
        for each in container.get("volumeMounts") or ()
    }


def _model_on_a_claim(model: str, mounts: Mapping[str, Object]) -> tuple[str | None, str | None]:
    """Its pvc:// name, and the path of the mount."""
    for path in sorted(mounts, key=len, reverse=True):
        claim = mounts[path].get("persistentVolumeClaim")
        if claim and PurePosixPath(model).is_relative_to(path):
            folder = PurePosixPath(claim["claimName"], mounts[path].get("subPath", ""))
            return f"pvc://{folder / PurePosixPath(model).relative_to(path)}", path
    return None, None


def _add_mounts(mounts: Mapping[str, Object], container: Object, draft: Draft) -> None:
    caches = [
        each.get("value") or "" for each in container.get("env") or () if each["name"] in _CACHE_VARIABLES
    ]
    for path, mount in mounts.items():
        is_cache = ".cache" in path or any(PurePosixPath(each).is_relative_to(path) for each in caches)
        if (
            is_cache
            and (claim := mount.get("persistentVolumeClaim"))
            and not draft.get("source.cacheClaimName")
        ):
            draft.set("source.cacheClaimName", claim["claimName"], f"volume {mount['name']}")
        elif path.rstrip("/") != "/dev/shm":  # engine pods have that
            draft.leave_out(
                f"volume {mount['name']} at {path}", "engine pods mount only the model and a cache"
            )


def _add_rollout(strategy: Object, draft: Draft) -> None:
    recreate = {"maxSurge": 0, "maxUnavailable": "100%"} if strategy.get("type") == "Recreate" else None
    if rollout := recreate or strategy.get("rollingUpdate"):
        draft.set("rollout", {"maxSurge": "25%", "maxUnavailable": "25%"} | rollout, "strategy")


def _add_pod(template: Object, container: Object, draft: Draft) -> None:
    pod, metadata = template["spec"], template.get("metadata") or {}
    if labels := metadata.get("labels"):
        why = "the old Service would select the new pods; add any that you need to spec.pod.labels"
        draft.leave_out(f"labels {', '.join(labels)}", why)
    if annotations := metadata.get("annotations"):
        draft.set("pod.annotations", annotations, "annotations")
    for name, value in pod.items():
        if name in PLACEMENT_FIELDS:
            draft.set(f"pod.{name}", value, name)
        elif value and name not in _POD_FIELDS:
            draft.leave_out(name, "engine pods have no such field")
    for name in (name for name, value in container.items() if value and name not in _CONTAINER_FIELDS):
        draft.leave_out(f"the container's {name}", "engine pods have no such field")
    for other in (each for each in pod["containers"] if each is not container):
        draft.leave_out(f"container {other.get('name')}", "engine pods run vLLM alone")
