"""The gateway's config file. The operator writes it, and the gateway follows its changes."""

from enum import StrEnum
from hashlib import sha256
from typing import Annotated, Self

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

TENANT_NAME_PATTERN = "^[a-z0-9]([-a-z0-9._]{0,61}[a-z0-9])?$"


class PriorityClass(StrEnum):
    """Best first."""

    INTERACTIVE = "interactive"
    STANDARD = "standard"
    BATCH = "batch"


class PodSelector(BaseModel, frozen=True):
    namespace: str
    labels: dict[str, str]
    port: int


class TenantConfig(BaseModel, frozen=True, allow_inf_nan=False):
    name: str = Field(pattern=TENANT_NAME_PATTERN)
    key_digests: list[Annotated[str, Field(pattern="^[0-9a-f]{64}$")]] = []  # with none, it is locked out
    weight: PositiveFloat = 1
    priority_class: PriorityClass = PriorityClass.STANDARD
    tokens_per_minute: PositiveInt | None = None
    requests_per_minute: PositiveInt | None = None
    max_concurrent_requests: PositiveInt | None = None


class Targets(BaseModel, frozen=True, allow_inf_nan=False):
    """The parts of the SLO that waiting can break, in seconds."""

    time_to_first_token: PositiveFloat | None = None
    latency: PositiveFloat | None = None


class Waking(BaseModel, frozen=True, allow_inf_nan=False):
    """For a deployment that may have no engine until a request asks for one."""

    hold_seconds: PositiveFloat
    model: str  # what /v1/models lists meanwhile


class GatewayConfig(BaseModel, frozen=True):
    engines: list[str] = []  # base URLs
    pods: PodSelector | None = None  # instead of `engines`, to find them by watching Kubernetes
    tenants: list[TenantConfig] = []  # with none, no key is needed
    targets: Targets = Targets()
    waking: Waking | None = None
    replicas: PositiveInt = 1  # gateways that share the tenants' quotas

    @model_validator(mode="after")
    def _tenants_differ(self) -> Self:
        if len({tenant.name for tenant in self.tenants}) < len(self.tenants):
            raise ValueError("tenants must have different names")
        digests = [digest for tenant in self.tenants for digest in set(tenant.key_digests)]
        if len(set(digests)) < len(digests):
            raise ValueError("tenants must have different keys")
        return self


def key_digest(key: str) -> str:
    return sha256(key.encode(errors="replace")).hexdigest()


def pod_url(address: str, port: int) -> str:
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
