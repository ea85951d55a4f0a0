"""Every object that a resource owns, as a pure function of its spec. `setpoint render` prints these."""

from collections.abc import Mapping
from dataclasses import dataclass

from setpoint_engine.core.knobs import Knobs
from setpoint_gateway.config import GatewayConfig, PodSelector
from setpoint_operator.control.routes import own_config, pool_of, shared_config
from setpoint_operator.control.workloads import NO_ROLLOUT, ExtraEngine, Rollout
from setpoint_operator.kube.objects.common import (
    ADMIN,
    COMPONENT_LABEL,
    ENGINE,
    GATEWAY,
    PORT,
    PROBE,
    TOKEN_ISSUE_ANNOTATION,
    TOKEN_KEY,
    WORKER,
    Object,
    Owner,
    disruption_budget,
)
from setpoint_operator.kube.objects.engines import (
    Running,
    canary_objects,
    check_objects,
    engine_objects,
    extra_objects,
)
from setpoint_operator.kube.objects.exposure import exposure, service
from setpoint_operator.kube.objects.gateways import gateway_objects, route_secret
from setpoint_operator.kube.objects.groups import ranks_policy
from setpoint_operator.runtimes import policy_of
from setpoint_operator.runtimes.interface import Platform
from setpoint_operator.spec import SharedGatewaySpec, Spec
from setpoint_operator.spec.names import GATEWAY_KIND
from setpoint_operator.spec.tenancy import TenantKeys

_OPERATOR_LABELS = {"app.kubernetes.io/name": "setpoint-operator"}


@dataclass(frozen=True)
class Installation:
    """What the operator was installed with."""

    engine_image: str
    cuda_image: str
    gateway_image: str
    operator_namespace: str | None = None
    scraper_namespaces: tuple[str, ...] = ()
    is_ipv6: bool = False  # of pods' first addresses
    assigns_users: bool = False  # as OpenShift does, which refuses a pod that names its own

    @property
    def platform(self) -> Platform:
        return Platform(self.engine_image, self.cuda_image, self.is_ipv6, self.assigns_users)


@dataclass(frozen=True)
class Situation:
    """What the children depend on, besides the spec."""

    knobs: Knobs | None
    token: str
    keys: TenantKeys
    running: Running | None = None
    rollout: Rollout = NO_ROLLOUT
    outgoing: Mapping[str, str] | None = None  # the engines' settings, while some have an earlier template
    replaced: Object | None = None  # the engines' last workload, once `nodes` has changed its kind


def children(owner: Owner, spec: Spec, now: Situation, installation: Installation) -> list[Object]:
    """In the order to apply them: what a pod needs comes before its Deployment."""
    platform = installation.platform
    pool, rollout = pool_of(owner.name, spec, now.token), now.rollout
    if spec.gateway.ref:
        first, gateway = [], [route_secret(owner, spec.gateway.ref, pool)]
    else:
        engines = PodSelector(namespace=owner.namespace, labels=owner.labels(ENGINE), port=PORT)
        config = own_config(pool, spec, now.keys, spec.gateway.replicas).model_copy(update={"pods": engines})
        first = [service(owner, spec.gateway)]  # its name is the likeliest to be taken
        gateway = [
            *gateway_objects(
                owner,
                spec.gateway,
                config,
                installation.gateway_image,
                spec.pod.image_pull_secrets,
                assigns_users=platform.assigns_users,
            ),
            *exposure(owner, spec.gateway),
        ]
    has_groups = spec.nodes > 1 or now.replaced or (rollout.canary and rollout.canary.spec.nodes > 1)
    return [
        *first,
        _admin_secret(owner, now.token),
        _network_policy(owner, spec, installation),
        *([ranks_policy(owner)] if has_groups else ()),
        *([now.replaced] if now.replaced else ()),
        *engine_objects(owner, spec, now.knobs, platform, now.running, rollout.commit, now.outgoing),
        *(check_objects(owner, rollout.check, platform) if rollout.check else ()),
        *(canary_objects(owner, rollout.canary, platform) if rollout.canary else ()),
        *gateway,
        disruption_budget(owner, ENGINE, *[WORKER] * bool(has_groups)),
    ]


def extra_children(owner: Owner, extra: ExtraEngine, installation: Installation) -> list[Object]:
    return [
        _network_policy(owner, extra.spec, installation, PROBE),
        *extra_objects(owner, extra, installation.platform),
    ]


def gateway_children(
    owner: Owner, spec: SharedGatewaySpec, config: GatewayConfig, token: str, installation: Installation
) -> list[Object]:
    """Of an LLMGateway. It has one watch on all the engines in its namespace, however many pools it has."""
    engines = PodSelector(namespace=owner.namespace, labels={COMPONENT_LABEL: ENGINE}, port=PORT)
    return [
        service(owner, spec),
        _admin_secret(owner, token),
        *gateway_objects(
            owner,
            spec,
            config.model_copy(update={"pods": engines}),
            installation.gateway_image,
            assigns_users=installation.assigns_users,
        ),
        *exposure(owner, spec),
    ]


def preview(name: str, namespace: str, spec: Spec, installation: Installation) -> list[Object]:
    """The children of a new resource, less what only a cluster knows: Secrets' data, and the owner's uid."""
    policy = policy_of(spec, None)
    situation = Situation(policy.start if policy.defaults else None, "", TenantKeys({}, {}))
    objects = children(
        Owner(name, namespace, ""), spec.with_replicas(spec.first_replicas), situation, installation
    )
    return _as_previewed(objects)


def preview_gateway(
    name: str, namespace: str, spec: SharedGatewaySpec, installation: Installation
) -> list[Object]:
    config = shared_config([], {}, spec, TenantKeys({}, {}), spec.replicas)
    return _as_previewed(
        gateway_children(Owner(name, namespace, "", kind=GATEWAY_KIND), spec, config, "", installation)
    )


def _admin_secret(owner: Owner, token: str) -> Object:
    secret = owner.secret(ADMIN, {TOKEN_KEY: token})
    if owner.token_issue:
        secret["metadata"]["annotations"] = {TOKEN_ISSUE_ANNOTATION: owner.token_issue}
    return secret


def _as_previewed(objects: list[Object]) -> list[Object]:
    for child in objects:
        del child["metadata"]["ownerReferences"]
        if child["kind"] == "Secret":
            child["data"] = dict.fromkeys(child["data"], "")
    return objects


def _network_policy(owner: Owner, spec: Spec, installation: Installation, component: str = ENGINE) -> Object:
    """Engines take connections from their gateway, the operator and Prometheus."""
    gateways = [
        owner,
        *(Owner(name, owner.namespace, "", kind=GATEWAY_KIND) for name in filter(None, [spec.gateway.ref])),
    ]
    peers: list[Object] = [{"podSelector": {"matchLabels": each.labels(GATEWAY)}} for each in gateways]
    if namespace := installation.operator_namespace:
        peers += [_within(namespace) | {"podSelector": {"matchLabels": _OPERATOR_LABELS}}]
    peers += map(_within, installation.scraper_namespaces)
    rules = {
        "podSelector": {"matchLabels": owner.labels(component)},
        "policyTypes": ["Ingress"],
        "ingress": [{"from": peers, "ports": [{"protocol": "TCP", "port": PORT}]}],
    }
    return owner.child("NetworkPolicy", component, spec=rules)


def _within(namespace: str) -> Object:
    return {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}}}
