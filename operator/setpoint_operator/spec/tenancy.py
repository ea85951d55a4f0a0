"""The spec's sections on tenants and autoscaling, and the tenants' keys."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import Field, model_validator

from setpoint_gateway.config import (
    TENANT_NAME_PATTERN,
    PriorityClass,
    StoreConfig,
    key_digest,
    keys_version,
)
from setpoint_operator.spec.rules import named_items
from setpoint_operator.spec.section import Count, Section, Share
from setpoint_operator.spec.units import Duration, seconds
from setpoint_tuner.scaling.autoscaler import ScalingPolicy

MOST_TENANTS = 256
BUDGET_NEEDS_A_STORE = "on a cluster, tokensPerDay and tokensPerMonth need the gateway to have a store"
_MOST_KEYS, _LONGEST_KEY = 16, 4096

Rate = Annotated[int, Field(ge=1, le=1 << 40, strict=True)]


class SecretKeyRef(Section):
    name: str = Field(max_length=253, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")
    """A Secret in the same namespace. Locally, one in the same file."""
    key: str = Field(max_length=253, pattern=r"^[-._a-zA-Z0-9]+$")
    """The entry in it."""


class TenantSpec(Section):
    name: str = Field(max_length=63, pattern=TENANT_NAME_PATTERN)
    """Labels the tenant's usage in metrics."""
    key_secret_ref: SecretKeyRef
    """Where the tenant's API key is. To rotate with an overlap, put one key on each line."""
    weight: float = Field(1, ge=0.001, le=1_000_000, strict=True)
    """The tenant's share of tokens while others of its class are waiting too."""
    priority_class: PriorityClass = PriorityClass.STANDARD
    """interactive goes before standard. batch fills spare room, and is outside the SLO."""
    tokens_per_minute: Rate | None = None
    """Prompt and output tokens together. By default, no limit."""
    requests_per_minute: Rate | None = None
    """By default, no limit."""
    max_concurrent_requests: Count | None = None
    """Most requests open at once, waiting ones included. By default, no limit."""
    tokens_per_day: Rate | None = None
    """A budget of prompt and output tokens for each day, in UTC. On a cluster it needs a store."""
    tokens_per_month: Rate | None = None
    """The same for each calendar month."""

    @property
    def has_budget(self) -> bool:
        return bool(self.tokens_per_day or self.tokens_per_month)

    @property
    def has_quota(self) -> bool:
        return bool(self.tokens_per_minute or self.requests_per_minute or self.max_concurrent_requests)


Tenants = Annotated[list[TenantSpec], *named_items(most=MOST_TENANTS)]


class StoreSpec(Section):
    url_secret_ref: SecretKeyRef
    """Where the URL of a Valkey or Redis is, such as redis://:PASSWORD@valkey:6379, or rediss:// for TLS."""


class AutoscalingSpec(Section):
    min_replicas: int = Field(1, ge=0, le=1024, strict=True)
    """The fewest engines. At 0, an idle deployment stops, and the next request wakes it."""
    max_replicas: int = Field(ge=1, le=1024, strict=True)
    """The most engines."""
    target_occupancy: Share = ScalingPolicy.target_occupancy
    """How much of what a replica can give may be used. Of its capacity at the SLO, up to 15% more."""
    scale_down_after: Duration = "2m"
    """How long fewer engines must have been enough before any is removed, or 1.5 start-ups if longer."""
    scale_to_zero_after: Duration = "5m"
    """With minReplicas 0, how long without a request before the last engine stops."""
    wake_timeout: Duration = "10m"
    """With minReplicas 0, how long a request is held while an engine starts."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError(
                f"minReplicas ({self.min_replicas}) must be at most maxReplicas ({self.max_replicas})"
            )
        return self

    def policy(self) -> ScalingPolicy:
        return ScalingPolicy(
            min_replicas=self.min_replicas,
            max_replicas=self.max_replicas,
            target_occupancy=self.target_occupancy,
            scale_down_seconds=seconds(self.scale_down_after),
            scale_to_zero_seconds=seconds(self.scale_to_zero_after),
        )


@dataclass(frozen=True)
class TenantKeys:
    digests: Mapping[str, Sequence[str]]  # by tenant
    locked_out: Mapping[str, str]  # why, by tenant; fit for status
    store: StoreConfig | None = None  # its URL is a secret too, and is read with them

    @property
    def version(self) -> str:
        return keys_version(digest for each in self.digests.values() for digest in each)


def tenant_keys(tenants: Sequence[TenantSpec], secrets: Mapping[str, Mapping[str, bytes]]) -> TenantKeys:
    """`secrets` has the decoded entries of each Secret that exists, by its name."""
    digests: dict[str, set[str]] = {}
    locked_out: dict[str, str] = {}
    for tenant in tenants:
        try:
            digests[tenant.name] = set(map(key_digest, _read_keys(tenant.key_secret_ref, secrets)))
        except ValueError as error:
            locked_out[tenant.name] = str(error)
    # A key that two tenants have could be billed to neither.
    holders = Counter(digest for each in digests.values() for digest in each)
    own = {name: sorted(d for d in each if holders[d] == 1) for name, each in digests.items()}
    locked_out |= {name: "another tenant has the same key" for name, each in own.items() if not each}
    return TenantKeys(own, locked_out)


def store_config(store: StoreSpec, secrets: Mapping[str, Mapping[str, bytes]], scope: str) -> StoreConfig:
    reference = store.url_secret_ref
    try:
        url = _read_entry(reference, secrets).strip()
    except ValueError as error:
        return StoreConfig(scope=scope, problem=str(error))
    if re.fullmatch(r"(redis|valkey)s?://[!-~]{1,4096}", url):
        return StoreConfig(scope=scope, url=url)
    problem = f"entry {reference.key} of Secret {reference.name} must be one redis:// or rediss:// URL"
    return StoreConfig(scope=scope, problem=problem)


def _read_entry(reference: SecretKeyRef, secrets: Mapping[str, Mapping[str, bytes]]) -> str:
    if reference.name not in secrets:
        raise ValueError(f"Secret {reference.name} is missing")
    if (value := secrets[reference.name].get(reference.key)) is None:
        raise ValueError(f"Secret {reference.name} has no entry {reference.key}")
    return value.decode(json.detect_encoding(value), "replace")  # as a file may have been saved


def _read_keys(reference: SecretKeyRef, secrets: Mapping[str, Mapping[str, bytes]]) -> list[str]:
    text = _read_entry(reference, secrets)
    keys = [line.strip() for line in text.splitlines() if line.strip()]
    fit_a_header = all(key.isascii() and key.isprintable() and len(key) <= _LONGEST_KEY for key in keys)
    if not (1 <= len(keys) <= _MOST_KEYS and fit_a_header):
        raise ValueError(
            f"entry {reference.key} of Secret {reference.name} must have 1 to {_MOST_KEYS} keys, "
            f"one a line, each of at most {_LONGEST_KEY} printable ASCII characters"
        )
    return keys
