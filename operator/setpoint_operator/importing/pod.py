"""The rest of a pod: its placement, its security context, and the containers beside vLLM."""

from setpoint_operator.importing.draft import Draft, Object
from setpoint_operator.importing.storage import Storage
from setpoint_operator.spec.pod import PLACEMENT_FIELDS
from setpoint_operator.spec.pod.containers import Container

# What the API server fills in.
_DEFAULTS = {
    "restartPolicy": "Always",
    "dnsPolicy": "ClusterFirst",
    "schedulerName": "default-scheduler",
    "terminationGracePeriodSeconds": 30,
    "terminationMessagePath": "/dev/termination-log",
    "terminationMessagePolicy": "File",
    "imagePullPolicy": "IfNotPresent",
}
_OF_THE_POD = ("containers", "initContainers", "volumes", "securityContext")
_OF_VLLM = (
    "name",
    "image",
    "command",
    "args",
    "env",
    "envFrom",
    "resources",
    "volumeMounts",
    "securityContext",
)
_OURS = ("ports", "livenessProbe", "readinessProbe", "startupProbe")
_OF_OTHERS = {each.alias for each in Container.model_fields.values()}


def add_pod(template: Object, container: Object, storage: Storage, draft: Draft) -> None:
    pod, metadata = _stated(template["spec"]), template.get("metadata") or {}
    if labels := metadata.get("labels"):
        why = "the old Service would select the new pods; add any that you need to spec.pod.labels"
        draft.leave_out(f"labels {', '.join(labels)}", why)
    if annotations := metadata.get("annotations"):
        draft.set("pod.annotations", annotations, "annotations")
    if account := pod.pop("serviceAccount", None):
        pod.setdefault("serviceAccountName", account)
    for name, value in pod.items():
        if name in (*PLACEMENT_FIELDS, "terminationGracePeriodSeconds"):
            draft.set(f"pod.{name}", value, name)
        elif name not in _OF_THE_POD:
            draft.leave_out(name, "engine pods have no such field")
    for name, value in (pod.get("securityContext", {}) | (container.get("securityContext") or {})).items():
        if value or name != "privileged":
            draft.set(f"pod.securityContext.{name}", value, f"securityContext.{name}")
    _name_the_rest(_stated(container), draft)
    for other in pod.get("initContainers", ()):
        _add_container(other, "sidecars" if other.get("restartPolicy") else "initContainers", storage, draft)
    for other in pod["containers"]:
        if other is not container:
            _add_container(other, "sidecars", storage, draft)


def quantities(resources: Object) -> Object:
    """As text, since a cluster takes no fraction in a custom resource."""
    sections = (section for section in ("requests", "limits") if resources.get(section))
    return {section: {name: str(each) for name, each in resources[section].items()} for section in sections}


def _stated(fields: Object) -> Object:
    return {
        name: each for name, each in fields.items() if each not in (None, False, [], {}, _DEFAULTS.get(name))
    }


def _name_the_rest(container: Object, draft: Draft) -> None:
    if ours := [name for name in _OURS if name in container]:
        draft.leave_out(f"the container's {', '.join(ours)}", "the operator sets its own")
    for name in container:
        if name not in (*_OF_VLLM, *_OURS):
            draft.leave_out(f"the container's {name}", "engine pods have no such field")


def _add_container(given: Object, field: str, storage: Storage, draft: Draft) -> None:
    stated, origin = _stated(given), f"container {given.get('name')}"
    container = {name: each for name, each in stated.items() if name in _OF_OTHERS}
    if dropped := [name for name in stated if name not in _OF_OTHERS]:
        draft.leave_out(f"{', '.join(dropped)} of {origin}", f"pod.{field} has no such field")
    if "resources" in container:
        container["resources"] = quantities(container["resources"])
    mounts = [storage.carry(each, draft) for each in container.get("volumeMounts", ())]
    if mounts:
        container["volumeMounts"] = [each for each in mounts if each]
    if not (draft.extend(f"pod.{field}", [container], origin) and all(mounts)) and field == "initContainers":
        draft.wont_start.append(f"{origin} isn't carried over whole, and vLLM may need what it prepares")
    elif not (draft.get("pod.securityContext.runAsUser") is not None or "securityContext" in container):
        draft.to_check.append(f"{origin} will run as user 65532, unless its securityContext says otherwise")
