"""Every object that a resource owns, as a pure function of its spec. `setpoint render` prints these."""

from dataclasses import dataclass

from setpoint_engine.core.knobs import Knobs
from setpoint_operator.kube.engine_objects import engine_objects
from setpoint_operator.kube.gateway_objects import gateway_objects, service
from setpoint_operator.kube.objects import (
    ADMIN,
    ENGINE,
    GATEWAY,
    PORT,
    TOKEN_ISSUE_ANNOTATION,
    TOKEN_KEY,
    Object,
    Owner,
    disruption_budget,
)
from setpoint_operator.runtimes import policy_of
from setpoint_operator.runtimes.interface import Images
from setpoint_operator.spec import Spec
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


@dataclass(frozen=True)
class Situation:
    """What the children depend on, besides the spec."""

    knobs: Knobs | None
    token: str
    keys: TenantKeys
    running: Object | None = None  # the engines' Deployment, while it has a working pod


def children(owner: Owner, spec: Spec, now: Situation, installation: Installation) -> list[Object]:
    """In the order to apply them: what a pod needs comes before its Deployment."""
    secret = owner.secret(ADMIN, {TOKEN_KEY: now.token})
    if owner.token_issue:
        secret["metadata"]["annotations"] = {TOKEN_ISSUE_ANNOTATION: owner.token_issue}
    images = Images(installation.engine_image, installation.cuda_image)
    guarded = (ENGINE, GATEWAY) if spec.gateway.replicas > 1 else (ENGINE,)
    return [
        service(owner),  # its name is the likeliest to be taken, and then nothing else is made
        secret,
        _network_policy(owner, installation),
        *engine_objects(owner, spec, now.knobs, images, now.running, is_ipv6=installation.is_ipv6),
        *gateway_objects(owner, spec, now.keys, installation.gateway_image),
        *(disruption_budget(owner, each) for each in guarded),
    ]


def preview(name: str, namespace: str, spec: Spec, installation: Installation) -> list[Object]:
    """The children of a new resource, less what only a cluster knows: Secrets' data, and the owner's uid."""
    policy = policy_of(spec, None)
    situation = Situation(policy.start if policy.defaults else None, "", TenantKeys({}, {}))
    objects = children(
        Owner(name, namespace, ""), spec.with_replicas(spec.first_replicas), situation, installation
    )
    for child in objects:
        del child["metadata"]["ownerReferences"]
        if child["kind"] == "Secret":
            child["data"] = dict.fromkeys(child["data"], "")
    return objects


def _network_policy(owner: Owner, installation: Installation) -> Object:
    """Engines take connections from their own gateway, the operator and Prometheus."""
    peers: list[Object] = [{"podSelector": {"matchLabels": owner.labels(GATEWAY)}}]
    if namespace := installation.operator_namespace:
        peers += [_within(namespace) | {"podSelector": {"matchLabels": _OPERATOR_LABELS}}]
    peers += map(_within, installation.scraper_namespaces)
    spec = {
        "podSelector": {"matchLabels": owner.labels(ENGINE)},
        "policyTypes": ["Ingress"],
        "ingress": [{"from": peers, "ports": [{"protocol": "TCP", "port": PORT}]}],
    }
    return owner.child("NetworkPolicy", ENGINE, spec=spec)


def _within(namespace: str) -> Object:
    return {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}}}
