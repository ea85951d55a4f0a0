"""Who is asking, and whether their quotas let them."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from setpoint_gateway.config import GatewayConfig, PriorityClass, TenantConfig, key_digest, keys_version
from setpoint_gateway.demand import Demand
from setpoint_gateway.errors import RefusalError
from setpoint_gateway.tenancy.quota import Quota
from setpoint_gateway.tenancy.retries import RetryBudget

_LEARNING_RATE = 0.2


class Tenant:
    """It outlives changes to the config, so that editing a quota or a key forgives no debt."""

    def __init__(self, name: str) -> None:
        self.name = name  # empty for everyone, where there are no tenants
        self.weight = 1.0
        self.priority_class = PriorityClass.STANDARD
        self.models: frozenset[str] | None = None  # None for all
        self.open_requests = 0
        self.tokens = Quota()
        self.retries = RetryBudget()
        self._requests = Quota()
        self._most_open = math.inf
        self._typical_output = 256.0
        self._tokens_per_guess = 1.0

    def configure(self, config: TenantConfig, gateways: int, now: float) -> None:
        self.weight, self.priority_class = config.weight, config.priority_class
        self.models = None if config.models is None else frozenset(config.models)
        self.tokens.set_limit(config.tokens_per_minute and config.tokens_per_minute / gateways, now)
        self._requests.set_limit(config.requests_per_minute and config.requests_per_minute / gateways, now)
        most = config.max_concurrent_requests
        self._most_open = math.ceil(most / gateways) if most else math.inf

    @contextmanager
    def visit(self, now: float) -> Iterator[None]:
        """Counts a request as open, or refuses it."""
        if self.open_requests >= self._most_open:
            raise self._over(f"{self._most_open} requests at once", 1)
        self.check_tokens(now)
        if wait := self._requests.seconds_until_open(now):
            raise self._over(f"{self._requests.per_minute:.12g} requests a minute", wait)
        self._requests.spend(1, now)
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1

    def check_tokens(self, now: float) -> None:
        if wait := self.tokens.seconds_until_open(now):
            raise self._over(f"{self.tokens.per_minute:.12g} tokens a minute", wait)

    def rate_limit_headers(self, now: float) -> dict[str, str]:
        return self._requests.headers("requests", now) | self.tokens.headers("tokens", now)

    def expected_prompt(self, demand: Demand) -> int:
        return round(demand.prompt_tokens * (self._tokens_per_guess if demand.is_text else 1))

    def expected_output(self, demand: Demand) -> int:
        return round(min(demand.max_tokens or math.inf, self._typical_output) * demand.sequences)

    def learn(self, demand: Demand, prompt_tokens: int, output_tokens: int) -> None:
        """From a whole answer, to guess better at the next."""
        length = output_tokens / demand.sequences
        # One that max_tokens cut short doesn't show that answers are short.
        if length > self._typical_output or 0 < length < (demand.max_tokens or math.inf):
            self._typical_output += _LEARNING_RATE * (length - self._typical_output)
        if demand.is_text and demand.blocks:  # a shorter one is mostly its chat template
            ratio = prompt_tokens / demand.prompt_tokens
            self._tokens_per_guess += _LEARNING_RATE * (ratio - self._tokens_per_guess)

    def _over(self, limit: str, wait: float) -> RefusalError:
        message = f"tenant {self.name} is at its limit of {limit}"
        return RefusalError(429, message, code="rate_limit_exceeded", retry_after=wait)


class Tenants:
    def __init__(self) -> None:
        self._anyone = Tenant("")
        self._by_name: dict[str, Tenant] = {}
        self._configured: dict[str, Tenant] = {}
        self._by_digest = self._configured

    @property
    def all(self) -> list[Tenant]:
        return list(self._by_name.values()) or [self._anyone]

    @property
    def need_keys(self) -> bool:
        return bool(self._by_name)

    @property
    def keys_version(self) -> str:
        return keys_version(self._by_digest)

    def revoke_all_but(self, digests: Collection[str]) -> None:
        """Of those that it was configured with, so that a later call can bring one back."""
        self._by_digest = {each: tenant for each, tenant in self._configured.items() if each in digests}

    def configure(self, config: GatewayConfig, now: float) -> None:
        self._by_name = {
            each.name: self._by_name.get(each.name) or Tenant(each.name) for each in config.tenants
        }
        self._by_digest = self._configured = {}
        for each in config.tenants:
            self._by_name[each.name].configure(each, config.replicas, now)
            self._configured |= dict.fromkeys(each.key_digests, self._by_name[each.name])

    def identify(self, authorization: str, api_key: str = "") -> Tenant | None:
        """Looks up a digest, so the time that it takes says nothing of any key."""
        if not self._by_name:
            return self._anyone
        scheme, _, key = authorization.partition(" ")
        key = key if scheme.lower() == "bearer" else api_key  # Anthropic's clients send X-Api-Key
        return self._by_digest.get(key_digest(key.strip())) if key else None
