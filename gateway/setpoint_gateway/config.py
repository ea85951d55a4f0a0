"""The gateway's config file. The operator writes it, and the gateway follows its changes."""

from collections.abc import Iterable
from enum import StrEnum
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

TENANT_NAME_PATTERN = "^[a-z0-9]([-a-z0-9._]{0,61}[a-z0-9])?$"
CANARY_ANNOTATION = "setpoint.dev/canary-percent"  # on a Pod, so that no gateway ever takes it for stable

# The clients' routes, beside /v1/models. With a wildcard, a path such as /v1/../admin could reach an engine.
GENERATING = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
POOLING = (
    *("/v1/embeddings", "/pooling", "/classify", "/score", "/v1/score"),
    *("/rerank", "/v1/rerank", "/v2/rerank"),
)
AUDIO = ("/v1/audio/transcriptions", "/v1/audio/translations")  # their bodies are forms
TOKENIZING = ("/tokenize", "/detokenize", "/v1/messages/count_tokens")
TOKENIZER_INFO = "/tokenizer_info"
LONGEST_SILENCE_SECONDS = 1800  # of an engine, in the middle of a request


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
    tokens_per_day: PositiveInt | None = None
    tokens_per_month: PositiveInt | None = None
    models: list[str] | None = None  # of `pools`, all that it may use


class StoreConfig(BaseModel, frozen=True):
    """Where usage is kept: in a file, or in Valkey or Redis, where quotas are shared too."""

    scope: str = "setpoint"  # gateways with the same one share
    path: Path | None = None
    url: str | None = Field(None, repr=False)
    problem: str = "it has no URL"  # if it has neither


class Targets(BaseModel, frozen=True, allow_inf_nan=False):
    """The parts of the SLO that waiting can break, in seconds."""

    time_to_first_token: PositiveFloat | None = None
    latency: PositiveFloat | None = None


class Waking(BaseModel, frozen=True, allow_inf_nan=False):
    """For a deployment that may have no engine until a request asks for one."""

    hold_seconds: PositiveFloat
    model: str  # what /v1/models lists meanwhile


class Canary(BaseModel, frozen=True):
    engines: list[str]
    percent: float = Field(gt=0, le=100)  # of conversations


class PoolConfig(BaseModel, frozen=True):
    """One deployment, behind a gateway that it may share."""

    name: str
    admin_token: str = Field("", repr=False)  # its engines'
    model: str | None = None
    adapters: list[str] = []
    engines: list[str] = []
    canary: Canary | None = None
    labels: dict[str, str] = {}  # which of the gateway's `pods` are its engines
    targets: Targets = Targets()
    waking: Waking | None = None
    allowed_origins: list[str] = ["*"]  # web pages that may read its answers, as in vLLM
    price_per_hour: float | None = None  # of each engine

    @property
    def names(self) -> list[str]:
        return [*filter(None, [self.model]), *self.adapters]


class GatewayConfig(BaseModel, frozen=True):
    engines: list[str] = []  # base URLs
    pods: PodSelector | None = None  # instead of `engines`, to find them by watching Kubernetes
    tenants: list[TenantConfig] = []  # with none, no key is needed
    targets: Targets = Targets()
    waking: Waking | None = None
    replicas: PositiveInt = 1  # gateways that share the tenants' quotas
    model: str | None = None  # for the access log
    adapters: list[str] = []  # requests for these go only to engines that have loaded them
    canary: Canary | None = None
    allowed_origins: list[str] = ["*"]
    price_per_hour: float | None = None
    store: StoreConfig | None = None
    pools: list[PoolConfig] | None = None  # to route by the request's `model`, in place of one set of engines

    def own_pool(self, admin_token: str) -> PoolConfig:
        names = ("adapters", "engines", "canary", "targets", "waking", "allowed_origins", "price_per_hour")
        shared = {name: getattr(self, name) for name in names}
        model = self.model or (self.waking.model if self.waking else None)
        return PoolConfig(name="", admin_token=admin_token, model=model, **shared)

    @model_validator(mode="after")
    def _pools_differ(self) -> Self:
        pools = self.pools or []
        for names in ([pool.name for pool in pools], [name for pool in pools for name in pool.names]):
            if len(set(names)) < len(names) or not all(names):
                raise ValueError("pools, and their models and adapters, must have names of their own")
        if self.pools is not None and (self.engines or self.canary or self.waking or self.adapters):
            raise ValueError("with pools, give engines, canary, waking and adapters in each pool")
        return self

    @model_validator(mode="after")
    def _tenants_differ(self) -> Self:
        if len({tenant.name for tenant in self.tenants}) < len(self.tenants):
            raise ValueError("tenants must have different names")
        digests = [digest for tenant in self.tenants for digest in set(tenant.key_digests)]
        if len(set(digests)) < len(digests):
            raise ValueError("tenants must have different keys")
        return self

    @property
    def key_digests(self) -> set[str]:
        return {digest for tenant in self.tenants for digest in tenant.key_digests}


def key_digest(key: str) -> str:
    return sha256(key.encode(errors="replace")).hexdigest()


def keys_version(digests: Iterable[str]) -> str:
    """The same wherever the same keys are in force."""
    return key_digest(" ".join(sorted(digests)))[:12]


def pod_url(address: str, port: int) -> str:
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
