"""Reads a Pod: where it listens, whether it is ready, and what is really wrong with it."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime

from setpoint_gateway.config import pod_url
from setpoint_operator.control.workloads import Member, explain_exit
from setpoint_operator.kube.objects.common import ENGINE, GATEWAY, PORT, Object, template_digest
from setpoint_operator.spec.pod.containers import OUR_CONTAINERS
from setpoint_operator.status import Incident

_OURS = (*OUR_CONTAINERS, GATEWAY)
_STARTING = ("ContainerCreating", "PodInitializing")
_LONGEST_CREATION_MINUTES = 20  # a CUDA image is gigabytes
_NEW_NODE_SECONDS = 600  # for a cluster to add one
_STOPPED_FROM_OUTSIDE = (0, 137, 143, 255)  # exit codes, as after its node's reboot
_USER_REMEDY = "Set pod.securityContext, and gateway.pod.securityContext, to ids that this namespace allows. "
_EVICTION_SECONDS = 1800  # an evicted Pod stays listed for far longer than it explains anything


def belongs_to(pod: Object, deployment_name: str) -> bool:
    """Labels alone would send the admin token to any pod that copies them, or to a node's own address."""
    owners = pod["metadata"].get("ownerReferences", [])
    return not pod["spec"].get("hostNetwork") and any(
        (owner["kind"] == "ReplicaSet" and owner["name"].rpartition("-")[0] == deployment_name)
        or (owner["kind"] == "StatefulSet" and owner["name"] == deployment_name)  # as a group's pods are
        for owner in owners
    )


def is_leaving(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"] or pod["status"].get("phase") in ("Failed", "Succeeded")


def is_ready(pod: Object) -> bool:
    return _condition(pod, "Ready").get("status") == "True"


def as_member(pod: Object, current_digest: str | None, now: float) -> Member:
    status, scheduled = pod.get("status", {}), _condition(pod, "PodScheduled")
    ready = is_ready(pod)
    return Member(
        name=pod["metadata"]["name"],
        url=pod_url(status["podIP"], PORT) if status.get("podIP") else None,
        ready=ready,
        is_current=template_digest(pod) == current_digest,
        problem=None if ready else _problem(pod, now),
        lacks_room="Insufficient" in scheduled.get("message", ""),
        awaits_node=_awaits_node(scheduled, now),
    )


def with_workers(leader: Member, workers: Iterable[Member]) -> Member:
    """A leader waits for its workers, so what is wrong with one of them is why it isn't ready."""
    if leader.ready or not (worker := next((each for each in workers if each.problem), None)):
        return leader
    problem = f"worker {worker.name}: {worker.problem}"
    return replace(leader, problem=problem, lacks_room=worker.lacks_room, awaits_node=worker.awaits_node)


def last_restart(pod: Object, *, is_engine: bool) -> Incident | None:
    for container in pod["status"].get("containerStatuses", [])[:1]:
        ended = container.get("state", {}).get("terminated") or container.get("lastState", {}).get(
            "terminated"
        )
        if ended and ended.get("finishedAt") and not is_leaving(pod):
            return Incident(
                time=ended["finishedAt"],
                member=pod["metadata"]["name"],
                reason="EngineRestarted" if is_engine else "GatewayRestarted",
                cause=_why_it_ended(ended),
            )
    return None


def eviction_of(pod: Object, event: Object | None = None) -> Incident | None:
    """Ours exit with 0 when told to stop, so only a condition may tell, or for its disk only an Event."""
    status, disruption = pod.get("status", {}), _condition(pod, "DisruptionTarget")
    told = (
        status if status.get("phase") == "Failed" else None,
        disruption if disruption.get("status") == "True" else None,
        event,
    )
    if not (account := next((each for each in told if each and each.get("reason")), None)):
        return None
    since = (disruption or _condition(pod, "Ready")).get("lastTransitionTime")
    return Incident(
        time=since or pod["metadata"]["creationTimestamp"],
        member=pod["metadata"]["name"],
        reason="Evicted",
        cause=f"the cluster stopped it ({account['reason']}): {account.get('message', '')}",
    )


def has_ended_unexplained(pod: Object) -> bool:
    return is_leaving(pod) and "deletionTimestamp" not in pod["metadata"] and not eviction_of(pod)


def latest_eviction(incidents: Iterable[Incident], now: float) -> str | None:
    recent = (each for each in incidents if each.reason == "Evicted" and now - each.time < _EVICTION_SECONDS)
    latest = max(recent, key=lambda each: each.time, default=None)
    return f"{latest.member}: {latest.cause}" if latest else None


def refusal_of(deployment: Object) -> str | None:
    """Why its pods can't even be created: a quota, say, or an admission policy."""
    failure = _condition(deployment, "ReplicaFailure")
    if failure.get("status") != "True":
        return None
    message: str = failure.get("message", "")
    return _USER_REMEDY * ("runAsUser" in message or "fsGroup" in message) + message


def _condition(obj: Object, kind: str) -> Object:
    return next((each for each in obj.get("status", {}).get("conditions", []) if each["type"] == kind), {})


def _problem(pod: Object, now: float) -> str | None:
    status, scheduled = pod.get("status", {}), _condition(pod, "PodScheduled")
    if scheduled.get("reason") == "Unschedulable":
        return f"it can't be scheduled: {scheduled.get('message', '')}"
    unfinished = [each for each in status.get("initContainerStatuses", []) if not each.get("ready")]
    for container in (*unfinished, *status.get("containerStatuses", [])):
        state = container.get("state", {})
        waiting = state.get("waiting", {})
        whose = f"container {container['name']}: " if container.get("name", ENGINE) not in _OURS else ""
        if waiting.get("reason") not in (None, "CrashLoopBackOff", *_STARTING):
            return f"{whose}{waiting['reason']}: {waiting.get('message', '')}"
        ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
        if ended and ("running" not in state or _was_its_own_fault(ended)):
            return whose + _why_it_ended(ended)
    # A volume that can't be mounted shows only in Events, and the kubelet tries for ever.
    first: Object = next(iter((*unfinished, *status.get("containerStatuses", []))), {})
    waited = _age(_condition(pod, "Initialized"), now)
    if "waiting" in first.get("state", {}) and waited > 60 * _LONGEST_CREATION_MINUTES:
        return (
            f"it hasn't started in {_LONGEST_CREATION_MINUTES} minutes. A volume may not mount, such as a"
            " ReadWriteOnce claim that another node holds; `kubectl describe pod` has the cause"
        )
    return None


def _awaits_node(scheduled: Object, now: float) -> bool:
    lacks_claim = "not found" in scheduled.get("message", "")  # no new node would help
    is_young = _age(scheduled, now) < _NEW_NODE_SECONDS
    return scheduled.get("reason") == "Unschedulable" and is_young and not lacks_claim


def _age(condition: Object, now: float) -> float:
    since = condition.get("lastTransitionTime")
    return now - datetime.fromisoformat(since).timestamp() if since else 0


def _was_its_own_fault(ended: Object) -> bool:
    return ended.get("reason") == "OOMKilled" or ended.get("exitCode") not in _STOPPED_FROM_OUTSIDE


def _why_it_ended(ended: Object) -> str:
    if ended.get("reason") == "OOMKilled":
        return "it ran out of memory (OOMKilled); raise resources.limits.memory"
    return explain_exit(ended.get("exitCode"), ended.get("message", ""))
