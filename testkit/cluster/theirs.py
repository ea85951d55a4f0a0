"""A team's own workload, which an LLMTuner attaches to through kubectl."""

import json
import subprocess

import yaml

from setpoint_operator.kube.objects.common import restricted
from setpoint_operator.status import TunerStatus
from testkit.cluster.chart import NAMESPACE
from testkit.processes import SETPOINT

NAME, CONTAINER, PORT = "theirs", "server", 8200
_LABELS = {"app": NAME}


def deployment(command, arguments, variables=(), replicas=2):
    container = {
        "name": CONTAINER,
        "image": "theirs",
        "command": [command],
        "args": [*arguments, "--host=0.0.0.0", f"--port={PORT}"],
        "env": [{"name": name, "value": value} for name, value in dict(variables).items()],
        "ports": [{"containerPort": PORT}],
        "readinessProbe": {"httpGet": {"path": "/health", "port": PORT}},
        "securityContext": restricted({"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}),
    }
    template = {"metadata": {"labels": _LABELS}, "spec": {"containers": [container]}}
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": _LABELS},
        "strategy": {"type": "Recreate"},
        "template": template,
    }
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": NAME}, "spec": spec}


def pool():
    spec = {
        "selector": {"matchLabels": _LABELS},
        "targetPorts": [{"number": PORT}],
        "endpointPickerRef": {"name": "picker", "port": {"number": 9002}},
    }
    return {
        "apiVersion": "inference.networking.k8s.io/v1",
        "kind": "InferencePool",
        "metadata": {"name": NAME},
        "spec": spec,
    }


def attached(objects, *options):
    """What `setpoint attach` prints."""
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    return list(
        yaml.safe_load_all(
            subprocess.check_output([*SETPOINT, "attach", "-", *options], input=text, text=True)
        )
    )


def apply_as_the_docs_say(cluster, documents):
    flags = ("--server-side", "--field-manager=setpoint-attach", "--force-conflicts")
    cluster.kubectl(
        "apply", *flags, "-f", "-", stdin={"apiVersion": "v1", "kind": "List", "items": documents}
    )


def tuner_status(cluster, name=NAME):
    path = f"/apis/setpoint.dev/v1alpha1/namespaces/{NAMESPACE}/llmtuners/{name}"
    return TunerStatus.model_validate(cluster.plane.get(path)["status"])


def urls(cluster):
    return [f"http://{pod.address}:{PORT}" for pod in cluster.node.live(NAME) if pod.is_ready]
