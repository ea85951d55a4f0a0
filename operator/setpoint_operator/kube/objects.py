"""What all of a deployment's children have in common: names, labels, owner and pod hardening."""

import json
from base64 import b64encode
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from setpoint_operator.spec import API_VERSION, GROUP, KIND
from setpoint_operator.workloads import ADMIN_TOKEN_VARIABLE

Object = dict[str, Any]

PORT = 8000
DEPLOYMENT_LABEL, COMPONENT_LABEL = f"{GROUP}/deployment", "app.kubernetes.io/component"
TEMPLATE_ANNOTATION = f"{GROUP}/template"
TOKEN_KEY = "token"
_USER = 65532
_DRAIN_SECONDS = 300


@dataclass(frozen=True)
class Owner:
    name: str
    namespace: str
    uid: str

    def child_name(self, component: str) -> str:
        return f"{self.name}-{component}"

    def labels(self, component: str) -> dict[str, str]:
        """Never the owner's own labels: GitOps tools would take the children for theirs, and prune them."""
        return {DEPLOYMENT_LABEL: self.name, COMPONENT_LABEL: component}

    def reference(self) -> Object:
        return {"apiVersion": API_VERSION, "kind": KIND, "name": self.name, "uid": self.uid}

    def child(
        self, api_version: str, kind: str, component: str, *, name: str | None = None, **body: object
    ) -> Object:
        metadata = {
            "name": name or self.child_name(component),
            "namespace": self.namespace,
            "labels": self.labels(component) | {"app.kubernetes.io/managed-by": "setpoint"},
            "ownerReferences": [self.reference() | {"controller": True}],
        }
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def admin_secret(owner: Owner, token: str) -> Object:
    return owner.child("v1", "Secret", "admin", data={TOKEN_KEY: b64encode(token.encode()).decode()})


def probe(path: str, *, period: int, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": PORT},
        "periodSeconds": period,
        "timeoutSeconds": 3,
        "failureThreshold": failures,
    }


def deployment(owner: Owner, component: str, replicas: int, container: Object, pod: Object) -> Object:
    """A Deployment of one `setpoint` container, at the `restricted` Pod Security level."""
    token = {"secretKeyRef": {"name": owner.child_name("admin"), "key": TOKEN_KEY}}
    container = container | {
        "name": component,
        "command": ["setpoint"],
        # The kubelet would expand $(NAME) in a user's text.
        "args": [argument.replace("$", "$$") for argument in container["args"]],
        "env": [{"name": ADMIN_TOKEN_VARIABLE, "valueFrom": token}, *container.get("env", [])],
        "ports": [{"name": "http", "containerPort": PORT}],
        "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}, *container.get("volumeMounts", [])],
        "livenessProbe": probe("/health", period=10, failures=3),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    pod = pod | {
        "containers": [container],
        "volumes": [{"name": "scratch", "emptyDir": {}}, *pod.get("volumes", [])],
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": _DRAIN_SECONDS,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    digest = sha256(json.dumps(pod, sort_keys=True).encode()).hexdigest()[:12]
    metadata = {"labels": owner.labels(component), "annotations": {TEMPLATE_ANNOTATION: digest}}
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": owner.labels(component)},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
        "template": {"metadata": metadata, "spec": pod},
    }
    return owner.child("apps/v1", "Deployment", component, spec=spec)
