"""What all of a deployment's children have in common: names, labels, owner and pod hardening."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from setpoint_engine.core.wire import ADMIN_TOKEN_VARIABLE
from setpoint_operator.digests import digest_of
from setpoint_operator.spec.names import API_VERSION, GROUP, GROUP_API_VERSION, GROUP_KIND, KIND, TUNER_KIND
from setpoint_operator.spec.pod import PLACEMENT_FIELDS, AnyPod

Object = dict[str, Any]

PORT, METRICS_PORT = 8000, 9090
ENGINE, WORKER, GATEWAY, ADMIN = "engine", "worker", "gateway", "admin"
CANARY, CHECK, KNOBS, PROBE, ROUTE = "canary", "check", "knobs", "probe", "route"
DEPLOYMENT_LABEL, COMPONENT_LABEL = f"{GROUP}/deployment", "app.kubernetes.io/component"
TEMPLATE_ANNOTATION, TOKEN_ISSUE_ANNOTATION = f"{GROUP}/template", f"{GROUP}/token-issue"
TOKEN_KEY = "token"
USER = 65532
RBAC = "rbac.authorization.k8s.io"
# The kinds of child, with their API versions.
KINDS = {
    **dict.fromkeys(("Secret", "ConfigMap", "ServiceAccount", "Service"), "v1"),
    **dict.fromkeys(("Role", "RoleBinding"), f"{RBAC}/v1"),
    "Deployment": "apps/v1",
    GROUP_KIND: GROUP_API_VERSION,
    "PodDisruptionBudget": "policy/v1",
    **dict.fromkeys(("NetworkPolicy", "Ingress"), "networking.k8s.io/v1"),
    "HTTPRoute": "gateway.networking.k8s.io/v1",
}
WORKLOAD_KINDS = ("Deployment", GROUP_KIND)
OPTIONAL_KINDS = ("Ingress", "HTTPRoute", GROUP_KIND)  # a cluster may lack them, or not let us have them
_DRAIN_SECONDS, _HUNG_DRAIN_SECONDS = 300, 10
_SCRATCH = {"name": "scratch", "mountPath": "/scratch"}
_OF_A_CONTAINER = {"readOnlyRootFilesystem", "allowPrivilegeEscalation", "capabilities"}
_FIXED_IDS = ("runAsUser", "runAsGroup", "fsGroup", "fsGroupChangePolicy")


@dataclass(frozen=True)
class Owner:
    name: str
    namespace: str
    uid: str
    # Set once the admin Secret has been lost and made anew. Pods hold the old token, so this rolls them.
    token_issue: str | None = None
    kind: str = KIND

    @property
    def label(self) -> str:
        """No name has a dot, so another kind's children are never taken for a deployment's."""
        return (
            self.name
            if self.kind == KIND
            else f"{'tuner' if self.kind == TUNER_KIND else GATEWAY}.{self.name}"
        )

    def child_name(self, component: str) -> str:
        """An LLMGateway may have the name of a deployment that joins it, and so take over its URL."""
        return (
            f"{self.name}-{component}"
            if self.kind == KIND or component == GATEWAY
            else f"{self.name}-{GATEWAY}-{component}"
        )

    def labels(self, component: str) -> dict[str, str]:
        """Never the owner's own labels: GitOps tools would take the children for theirs, and prune them."""
        return {DEPLOYMENT_LABEL: self.label, COMPONENT_LABEL: component}

    def reference(self) -> Object:
        return {"apiVersion": API_VERSION, "kind": self.kind, "name": self.name, "uid": self.uid}

    def child(self, kind: str, component: str, *, name: str | None = None, **body: object) -> Object:
        metadata = {
            "name": name or self.child_name(component),
            "namespace": self.namespace,
            "labels": self.labels(component) | {"app.kubernetes.io/managed-by": "setpoint"},
            "ownerReferences": [self.reference() | {"controller": True}],
        }
        return {"apiVersion": KINDS[kind], "kind": kind, "metadata": metadata, **body}

    def secret(self, component: str, entries: Mapping[str, str]) -> Object:
        data = {key: b64encode(text.encode()).decode() for key, text in entries.items()}
        return self.child("Secret", component, data=data)


class Expanded(str):
    """An argument of ours, in which the kubelet is to expand $(NAME)."""


def placement(owner: Owner, component: str, pod: AnyPod) -> Object:
    """The fields that go to a Pod as they are, but that a spread with no selector is among its own kind."""
    fields = {
        name: value for name, value in pod.model_dump(exclude_none=True).items() if name in PLACEMENT_FIELDS
    }
    for spread in fields.get("topologySpreadConstraints", ()):
        if "labelSelector" not in spread:
            spread["labelSelector"] = {"matchLabels": owner.labels(component)}
            spread.setdefault("matchLabelKeys", ["pod-template-hash"])  # or pods on their way out would count
    return fields


def by_name(variables: list[Object]) -> list[Object]:
    """The last one wins: the API server refuses to apply a name twice."""
    return list({variable["name"]: variable for variable in variables}.values())


def template_of(workload: Object) -> Object:
    """Of a Deployment's pods, or of a LeaderWorkerSet's leaders."""
    spec = workload["spec"]
    template: Object = spec.get("template") or spec["leaderWorkerTemplate"].get(
        "leaderTemplate", {"metadata": {}}
    )
    return template


def template_digest(pod_or_template: Object) -> str | None:
    digest: str | None = pod_or_template["metadata"].get("annotations", {}).get(TEMPLATE_ANNOTATION)
    return digest


def probe(path: str, *, period: int, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": PORT},
        "periodSeconds": period,
        "timeoutSeconds": 3,
        "failureThreshold": failures,
    }


def hardened(name: str, container: Object) -> Object:
    """At the `restricted` Pod Security level. By default, it runs `setpoint`."""
    mounts = container.get("volumeMounts", [])
    return container | {
        "name": name,
        "command": container.get("command", ["setpoint"]),
        # The kubelet would expand $(NAME) in a user's text.
        "args": [
            str(each) if isinstance(each, Expanded) else each.replace("$", "$$") for each in container["args"]
        ],
        "volumeMounts": mounts
        if any(each["mountPath"] == _SCRATCH["mountPath"] for each in mounts)
        else [*mounts, _SCRATCH],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": restricted({"readOnlyRootFilesystem": True}),
    }


def restricted(given: Object) -> Object:
    """A container's security context: what is given, and otherwise the `restricted` level."""
    capabilities = given.get("capabilities", {}) | {"drop": ["ALL"]}
    may_be_root = {"runAsNonRoot": False} if given.get("runAsUser") == 0 else {}
    return may_be_root | given | {"allowPrivilegeEscalation": False, "capabilities": capabilities}


def _security(ours: Object, given: AnyPod, *, assigns_users: bool) -> tuple[Object, Object]:
    """The pod's, and its main container's."""
    theirs = given.security_context.model_dump(exclude_none=True) if given.security_context else {}
    ours = ours | {"runAsUser": USER, "runAsNonRoot": theirs.get("runAsUser") != 0}
    ours = {name: each for name, each in ours.items() if not (assigns_users and name in _FIXED_IDS)}
    pod = {name: each for name, each in theirs.items() if name not in _OF_A_CONTAINER}
    container = {name: each for name, each in theirs.items() if name in _OF_A_CONTAINER}
    return (
        ours | pod | {"seccompProfile": {"type": "RuntimeDefault"}},
        restricted({"readOnlyRootFilesystem": True} | container),
    )


def _evictable(volumes: Sequence[Object]) -> dict[str, str]:
    """An annotation. Without it, the cluster autoscaler keeps any node whose pod has an emptyDir."""
    names = [volume["name"] for volume in volumes if "emptyDir" in volume]
    return {"cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes": ",".join(names)}


def deployment(
    owner: Owner,
    component: str,
    replicas: int,
    container: Object,
    pod: Object,
    given: AnyPod,
    *,
    assigns_users: bool,
    surge: int | str = 1,
    unavailable: int | str = 0,
) -> Object:
    token = {"secretKeyRef": {"name": owner.child_name(ADMIN), "key": TOKEN_KEY}}
    of_pod, of_container = _security(pod.get("securityContext", {}), given, assigns_users=assigns_users)
    grace = given.termination_grace_period_seconds
    # One that hangs has no requests to finish, and would otherwise be given the pod's whole grace.
    brief = {"terminationGracePeriodSeconds": _HUNG_DRAIN_SECONDS}
    container = hardened(component, container) | {
        "env": [{"name": ADMIN_TOKEN_VARIABLE, "valueFrom": token}, *container.get("env", [])],
        "ports": [{"name": "http", "containerPort": PORT}, *container.get("ports", [])],
        "startupProbe": container["startupProbe"] | brief,
        "livenessProbe": probe("/health", period=10, failures=3) | brief,
        "securityContext": of_container,
    }
    if given.env_from:
        container["envFrom"] = [each.model_dump(exclude_none=True) for each in given.env_from]
    pod = pod | {
        "containers": [container],
        "volumes": [{"name": "scratch", "emptyDir": {}}, *pod.get("volumes", [])],
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": _DRAIN_SECONDS if grace is None else grace,
        "securityContext": of_pod,
    }
    labels, annotations = given.labels or {}, _evictable(pod["volumes"]) | (given.annotations or {})
    if owner.token_issue:
        annotations[TOKEN_ISSUE_ANNOTATION] = owner.token_issue
    digest = digest_of([pod, labels, annotations])
    metadata = {
        "labels": labels | owner.labels(component),
        "annotations": annotations | {TEMPLATE_ANNOTATION: digest},
    }
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": owner.labels(component)},
        "strategy": {
            "type": "RollingUpdate",
            "rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable},
        },
        "template": {"metadata": metadata, "spec": pod},
    }
    return owner.child("Deployment", component, spec=spec)


def selector(owner: Owner, component: str, *others: str) -> Object:
    if not others:
        return {"matchLabels": owner.labels(component)}
    among = {"key": COMPONENT_LABEL, "operator": "In", "values": [component, *others]}
    return {"matchLabels": {DEPLOYMENT_LABEL: owner.label}, "matchExpressions": [among]}


def disruption_budget(owner: Owner, component: str, *others: str) -> Object:
    """One pod at a time."""
    spec = {
        "selector": selector(owner, component, *others),
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return owner.child("PodDisruptionBudget", component, spec=spec)
