"""Reads a Pod: where it listens, whether it is ready, and what is really wrong with it."""

from setpoint_gateway.config import pod_url
from setpoint_operator.kube.objects import PORT, TEMPLATE_ANNOTATION, Object
from setpoint_operator.workloads import Member, explain_exit

_STARTING = ("ContainerCreating", "PodInitializing")


def is_leaving(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"] or pod.get("status", {}).get("phase") in (
        "Failed",
        "Succeeded",
    )


def template_digest(pod_or_template: Object) -> str | None:
    digest: str | None = pod_or_template["metadata"].get("annotations", {}).get(TEMPLATE_ANNOTATION)
    return digest


def as_member(pod: Object, current_digest: str | None) -> Member:
    status = pod.get("status", {})
    conditions = {condition["type"]: condition for condition in status.get("conditions", [])}
    ready = conditions.get("Ready", {}).get("status") == "True"
    return Member(
        name=pod["metadata"]["name"],
        url=pod_url(status["podIP"], PORT) if status.get("podIP") else None,
        ready=ready,
        is_current=template_digest(pod) == current_digest,
        problem=None if ready else _problem(status, conditions.get("PodScheduled", {})),
    )


def _problem(status: Object, scheduled: Object) -> str | None:
    if scheduled.get("reason") == "Unschedulable":
        return f"it can't be scheduled: {scheduled.get('message', '')}"
    for container in status.get("containerStatuses", []):
        state = container.get("state", {})
        waiting = state.get("waiting", {})
        if waiting.get("reason") not in (None, "CrashLoopBackOff", *_STARTING):
            return f"{waiting['reason']}: {waiting.get('message', '')}"
        if ended := state.get("terminated") or container.get("lastState", {}).get("terminated"):
            return _why_it_ended(ended)
    return None


def _why_it_ended(ended: Object) -> str:
    if ended.get("reason") == "OOMKilled":
        return "it ran out of memory (OOMKilled); raise resources.limits.memory"
    return explain_exit(ended.get("exitCode"), ended.get("message", ""))
