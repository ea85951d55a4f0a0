"""The gateway's objects. It watches engine Pods itself, so serving goes on while the operator is down."""

from setpoint_gateway.config import PodSelector
from setpoint_operator.kube.objects import (
    ENGINE,
    GATEWAY,
    PORT,
    RBAC,
    Object,
    Owner,
    deployment,
    evictable,
    probe,
)
from setpoint_operator.spec import Spec
from setpoint_operator.spec.tenancy import TenantKeys
from setpoint_operator.workloads import gateway_settings

_CONFIG_FOLDER, _CONFIG_FILE = "/etc/setpoint", "gateway.json"


def gateway_objects(owner: Owner, spec: Spec, keys: TenantKeys, image: str) -> list[Object]:
    name = owner.child_name(GATEWAY)
    engines = PodSelector(namespace=owner.namespace, labels=owner.labels(ENGINE), port=PORT)
    config = gateway_settings(spec, keys, spec.gateway.replicas).model_copy(update={"pods": engines})
    container = {
        "image": image,
        "args": ["gateway", "--host=0.0.0.0", f"--port={PORT}", f"--config={_CONFIG_FOLDER}/{_CONFIG_FILE}"],
        "volumeMounts": [{"name": "config", "mountPath": _CONFIG_FOLDER, "readOnly": True}],
        "resources": {"requests": {"cpu": "100m", "memory": "192Mi"}},
        "startupProbe": probe("/health", period=1, failures=120),
        # Not /ready: with no engine, clients should get a 503 that is recorded, not a refused connection.
        "readinessProbe": probe("/health", period=2, failures=3),
        # The Service sends connections to a pod for a moment after it is told to stop.
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", "5"]}}},
    }
    pod = spec.pod.model_dump(include={"image_pull_secrets"}, exclude_none=True) | {
        "serviceAccountName": name,
        "volumes": [{"name": "config", "secret": {"secretName": name}}],
    }
    watch_pods = {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}
    return [
        owner.child("ServiceAccount", GATEWAY),
        owner.child("Role", GATEWAY, rules=[watch_pods]),
        owner.child(
            "RoleBinding",
            GATEWAY,
            roleRef={"apiGroup": RBAC, "kind": "Role", "name": name},
            subjects=[{"kind": "ServiceAccount", "name": name, "namespace": owner.namespace}],
        ),
        # A Secret, because a weak key can be guessed from its digest.
        owner.secret(GATEWAY, {_CONFIG_FILE: config.model_dump_json(exclude_defaults=True)}),
        deployment(owner, GATEWAY, spec.gateway.replicas, container, pod, annotations=evictable([])),
    ]


def service(owner: Owner) -> Object:
    spec = {
        "selector": owner.labels(GATEWAY),
        "ports": [{"name": "http", "port": PORT, "targetPort": "http"}],
    }
    return owner.child("Service", GATEWAY, name=owner.name, spec=spec)


def service_url(owner: Owner) -> str:
    return f"http://{owner.name}.{owner.namespace}.svc:{PORT}"
