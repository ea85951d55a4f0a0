"""The gateway's objects. It watches engine Pods itself, so serving goes on while the operator is down."""

from collections.abc import Sequence

from setpoint_gateway.config import GatewayConfig, PoolConfig
from setpoint_operator.kube.objects.common import (
    ENGINE,
    GATEWAY,
    METRICS_PORT,
    PORT,
    RBAC,
    ROUTE,
    Object,
    Owner,
    by_name,
    deployment,
    disruption_budget,
    placement,
    probe,
)
from setpoint_operator.spec.gateway import FrontSpec, GatewayPod
from setpoint_operator.spec.names import GROUP
from setpoint_operator.spec.pod import PullSecret
from setpoint_operator.spec.pod.placement import TopologySpread

CONFIG_FILE, POOL_FILE = "gateway.json", "pool.json"
JOINS_ANNOTATION = f"{GROUP}/joins"
_CONFIG_FOLDER = "/etc/setpoint"
_RESOURCES = {"requests": {"cpu": "500m", "memory": "256Mi"}}
_OVER_NODES = TopologySpread.model_validate(
    {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
)


def gateway_objects(
    owner: Owner,
    spec: FrontSpec,
    config: GatewayConfig,
    image: str,
    pull_secrets: Sequence[PullSecret] | None = None,
    *,
    assigns_users: bool,
) -> list[Object]:
    name, given = owner.child_name(GATEWAY), spec.pod or GatewayPod()
    defaults = {"topology_spread_constraints": [_OVER_NODES], "image_pull_secrets": pull_secrets}
    given = given.model_copy(
        update={field: each for field, each in defaults.items() if getattr(given, field) is None}
    )
    container = {
        "image": image,
        "args": [
            *("gateway", "--host=0.0.0.0", f"--port={PORT}", f"--metrics-port={METRICS_PORT}"),
            f"--config={_CONFIG_FOLDER}/{CONFIG_FILE}",
        ],
        "ports": [{"name": "metrics", "containerPort": METRICS_PORT}],
        "volumeMounts": [{"name": "config", "mountPath": _CONFIG_FOLDER, "readOnly": True}],
        "env": by_name([each.model_dump(exclude_none=True) for each in given.env or ()]),
        "resources": given.resources.model_dump(exclude_defaults=True) if given.resources else _RESOURCES,
        "startupProbe": probe("/health", period=1, failures=120),
        # Not /ready: with no engine, clients should get a 503 that is recorded, not a refused connection.
        "readinessProbe": probe("/health", period=2, failures=3),
        # The Service sends connections to a pod for a moment after it is told to stop.
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", "5"]}}},
    }
    pod = placement(owner, GATEWAY, given) | {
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
        config_secret(owner, config),
        deployment(owner, GATEWAY, spec.replicas, container, pod, given, assigns_users=assigns_users),
        *[disruption_budget(owner, GATEWAY)] * (spec.replicas > 1),
    ]


def config_secret(owner: Owner, config: GatewayConfig) -> Object:
    """A Secret, because a weak key can be guessed from its digest."""
    return owner.secret(GATEWAY, {CONFIG_FILE: config.model_dump_json(exclude_defaults=True)})


def route_secret(owner: Owner, gateway: str, pool: PoolConfig) -> Object:
    """What a deployment that joins an LLMGateway has in place of its own."""
    pool = pool.model_copy(update={"labels": owner.labels(ENGINE)})
    secret = owner.secret(ROUTE, {POOL_FILE: pool.model_dump_json(exclude_defaults=True)})
    secret["metadata"]["annotations"] = {JOINS_ANNOTATION: gateway}
    return secret
