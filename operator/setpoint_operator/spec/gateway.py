"""The LLMGateway type, and what an LLMDeployment says of its own gateway or of the one that it joins."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import Field

from setpoint_engine.core.knobs import Knob
from setpoint_operator.spec.adapters import ModelName
from setpoint_operator.spec.names import NAME_PATTERN, NAME_RULE
from setpoint_operator.spec.pod import AnyPod
from setpoint_operator.spec.pod.resources import Resources
from setpoint_operator.spec.rules import SUBDOMAIN, ObjectName, matching, named_items, shaped
from setpoint_operator.spec.section import Flag, Section
from setpoint_operator.spec.tenancy import MOST_TENANTS, StoreSpec, TenantSpec
from setpoint_tuner.policy import Mode, Policy
from setpoint_tuner.state import TunerState

_USUAL_MOST_REPLICAS = 8
_HOST = rf"(\*\.)?{SUBDOMAIN}"
Host = Annotated[
    str, shaped(_HOST, longest=253), matching(_HOST, "must be a host name, such as llm.example.com")
]
Annotations = Annotated[dict[str, str], Field(max_length=32)]


class ServiceSpec(Section):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """As in a Service."""
    annotations: Annotations | None = None
    """For the Service, such as a cloud's settings for its load balancer."""


class IngressSpec(Section):
    host: Host | None = None
    """The name that clients use. By default, any."""
    class_name: ObjectName | None = None
    """The IngressClass. By default, the cluster's default one."""
    tls_secret_name: ObjectName | None = None
    """A Secret with the host's certificate."""
    annotations: Annotations | None = None
    """For the Ingress. They overrule ours, which let ingress-nginx and HAProxy pass long streams."""


class ParentRef(Section):
    name: ObjectName
    """A Gateway API Gateway."""
    namespace: ObjectName | None = None
    """Its namespace. By default, this one."""
    section_name: ObjectName | None = None
    """One of its listeners. By default, all."""


class HttpRouteSpec(Section):
    parent_refs: list[ParentRef] = Field(min_length=1, max_length=32)
    """The Gateways to attach to."""
    hostnames: list[Host] | None = Field(None, max_length=16)
    """The names that clients use. By default, those of the listeners."""
    annotations: Annotations | None = None
    """For the HTTPRoute."""
    timeouts: Flag = True
    """Whether the route turns its Gateway's time limit off. Set false on GKE, which has no such field."""


class GatewayPod(AnyPod):
    resources: Resources | None = None
    """For each gateway. By default it requests 500m of CPU and 256Mi of memory, and has no limits."""


class FrontSpec(Section):
    """What every gateway has, shared or not."""

    replicas: int = Field(1, ge=1, le=64, strict=True)
    """The fewest gateways on a cluster. With no store, each allows an equal part of every quota."""
    max_replicas: Annotated[int, Field(ge=1, le=64, strict=True)] | None = None
    """More are added up to this while they are busy. By default 8, or none if quotas would be divided."""
    store: StoreSpec | None = None
    """A Valkey or Redis, through which gateways share quotas, and in which they record usage."""
    pod: GatewayPod | None = None
    """The gateway pods' resources, environment and placement. Locally, only env and envFrom apply."""
    service: ServiceSpec | None = None
    """The Service in front of the gateway pods."""
    ingress: IngressSpec | None = None
    """Makes an Ingress for the clients' routes."""
    http_route: HttpRouteSpec | None = None
    """Makes a Gateway API HTTPRoute for the clients' routes."""

    def most_replicas(self, tenants: Sequence[TenantSpec]) -> int:
        would_divide = not self.store and any(each.has_quota for each in tenants)
        return max(self.replicas, self.max_replicas or (1 if would_divide else _USUAL_MOST_REPLICAS))

    def lacks_a_store_for(self, tenants: Sequence[TenantSpec]) -> bool:
        return not self.store and any(each.has_budget for each in tenants)


class Shedding(StrEnum):
    AUTO = "Auto"
    ALWAYS = "Always"
    NEVER = "Never"


class GatewaySpec(FrontSpec):
    ref: (
        Annotated[str, Field(json_schema_extra={"pattern": NAME_PATTERN}), matching(NAME_PATTERN, NAME_RULE)]
        | None
    ) = None
    """An LLMGateway in this namespace to join, in place of a gateway of its own."""
    shedding: Shedding = Shedding.AUTO
    """Whether too long a wait for the SLO gets a 503. With no tenants, Auto waits for Apply to settle."""

    def resolved(self, policy: Policy, tuner: TunerState, *, has_tenants: bool) -> Self:
        """A queue may be what the tuner is about to fix, so requests wait. Recommend changes no answer."""
        least, most = policy.bounds(Knob.SEQUENCES)
        is_hopeless = tuner.forecast and tuner.forecast.is_beyond_knobs
        may_add_room = policy.mode is Mode.APPLY and least < most and not (tuner.settled_at or is_hopeless)
        if (
            self.shedding is Shedding.AUTO
            and not has_tenants
            and (may_add_room or policy.mode is Mode.RECOMMEND)
        ):
            return self.model_copy(update={"shedding": Shedding.NEVER})
        return self


class SharedTenantSpec(TenantSpec):
    models: list[ModelName] | None = Field(None, max_length=256)
    """The models and adapters that it may use; a deployment's name stands for its model. By default, all."""


class SharedGatewaySpec(FrontSpec):
    tenants: Annotated[list[SharedTenantSpec], *named_items(most=MOST_TENANTS)] = Field([])
    """Who may send requests, with quotas over all models together. With none, no key is needed."""
