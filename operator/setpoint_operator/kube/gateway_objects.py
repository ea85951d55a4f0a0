"""The gateway's objects. It watches engine Pods itself, so serving goes on while the operator is down."""

from setpoint_gateway.config import GatewayConfig, PodSelector
from setpoint_operator.kube.engine_objects import ENGINE
from setpoint_operator.kube.objects import PORT, Object, Owner, deployment, probe

GATEWAY = "gateway"
_RBAC = "rbac.authorization.k8s.io"
_CONFIG_FOLDER, _CONFIG_FILE = "/etc/setpoint", "gateway.json"


def gateway_objects(owner: Owner, image: str) -> list[Object]:
    name = owner.child_name(GATEWAY)
    config = GatewayConfig(
        pods=PodSelector(namespace=owner.namespace, labels=owner.labels(ENGINE), port=PORT)
    )
    container = {
        "image": image,
        "args": ["gateway", "--host=0.0.0.0", f"--port={PORT}", f"--config={_CONFIG_FOLDER}/{_CONFIG_FILE}"],
        "volumeMounts": [{"name": "config", "mountPath": _CONFIG_FOLDER, "readOnly": True}],
        "resources": {"requests": {"cpu": "100m", "memory": "192Mi"}},
        "startupProbe": probe("/health", period=1, failures=120),
        # Not /ready: with no engine, clients should get a 503 that is recorded, not a refused connection.
        "readinessProbe": probe("/health", period=2, failures=3),
    }
    pod = {"serviceAccountName": name, "volumes": [{"name": "config", "configMap": {"name": name}}]}
    watch_pods = {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}
    service = {
        "selector": owner.labels(GATEWAY),
        "ports": [{"name": "http", "port": PORT, "targetPort": "http"}],
    }
    return [
        owner.child("v1", "ServiceAccount", GATEWAY),
        owner.child(f"{_RBAC}/v1", "Role", GATEWAY, rules=[watch_pods]),
        owner.child(
            f"{_RBAC}/v1",
            "RoleBinding",
            GATEWAY,
            roleRef={"apiGroup": _RBAC, "kind": "Role", "name": name},
            subjects=[{"kind": "ServiceAccount", "name": name, "namespace": owner.namespace}],
        ),
        owner.child("v1", "ConfigMap", GATEWAY, data={_CONFIG_FILE: config.model_dump_json()}),
        deployment(owner, GATEWAY, 1, container, pod),
        owner.child("v1", "Service", GATEWAY, name=owner.name, spec=service),
    ]


def service_url(owner: Owner) -> str:
    return f"http://{owner.name}.{owner.namespace}.svc:{PORT}"
