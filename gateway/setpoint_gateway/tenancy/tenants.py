"""Who is asking, and whether their quotas let them."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from enum import StrEnum
from typing import Self

from setpoint_gateway.config import GatewayConfig, PriorityClass, TenantConfig, key_digest, keys_version
from setpoint_gateway.demand import Demand
from setpoint_gateway.errors import RefusalError
from setpoint_gateway.tenancy import budget
from setpoint_gateway.tenancy.budget import Period, Spending
from setpoint_gateway.tenancy.quota import Quota
from setpoint_gateway.tenancy.retries import RetryBudget
from setpoint_gateway.tenancy.standing import Standing, Verdicts

_LEARNING_RATE = 0.2


class Limit(StrEnum):
    """The store's script has the same names."""

    TOKENS = "tokens"
    REQUESTS = "requests"
    CONCURRENCY = "concurrency"
    DAY = "day"
    MONTH = "month"
    PENDING = "pending"  # what is left of a budget is set aside for open requests


class Tenant:
    """It outlives changes to the config, so that editing a quota or a key forgives no debt."""

    def __init__(self, name: str, spending: Spending | None = None) -> None:
        self.name = name  # empty for everyone, where there are no tenants
        self.weight = 1.0
        self.priority_class = PriorityClass.STANDARD
        self.models: frozenset[str] | None = None  # None for all
        self.is_shared = (
            False  # the store judges its requests. Otherwise this gateway has a part of each limit.
        )
        self.open_requests = self.admitted_requests = 0
        self.pending_tokens = 0  # charged to its open requests, and not yet in the ledger
        self.unshared_tokens = 0  # charged since the store was last told
        self.tokens = Quota()
        self.retries = RetryBudget()
        self._requests = Quota()
        self._spending = spending or Spending()
        self._limits: dict[str, int] = {}
        self._parts = 1
        self._typical_output = 256.0
        self._tokens_per_guess = 1.0

    def configure(self, config: TenantConfig, gateways: int, now: float, *, has_store: bool = False) -> None:
        self.weight, self.priority_class = config.weight, config.priority_class
        self.models = None if config.models is None else frozenset(config.models)
        limits = {
            Limit.TOKENS: config.tokens_per_minute,
            Limit.REQUESTS: config.requests_per_minute,
            Limit.CONCURRENCY: config.max_concurrent_requests,
            Limit.DAY: config.tokens_per_day,
            Limit.MONTH: config.tokens_per_month,
        }
        self._limits = {name: limit for name, limit in limits.items() if limit}
        is_shared = has_store and bool(self._limits)
        parts = 1 if is_shared else gateways
        for quota, limit in ((self.tokens, limits[Limit.TOKENS]), (self._requests, limits[Limit.REQUESTS])):
            if is_shared != self.is_shared:
                quota.divide(parts / self._parts, now)
                self.unshared_tokens = 0
            quota.set_limit(limit and limit / parts, now)
        self.is_shared, self._parts = is_shared, parts

    def visit(self, now: float) -> "Visit":
        """Counts a request as open, or refuses it. The store is asked later, when its size is known."""
        visit = Visit(self)
        if not self.is_shared:
            visit.admit_locally(now)
        else:  # what is certain already spares reading its body
            self._check_concurrency()
            self._left_of_budgets()
        self.open_requests += 1
        return visit

    def count_request(self, now: float) -> None:
        self._check_concurrency()
        if wait := self._requests.seconds_until_open(now):
            raise self.refusal(Limit.REQUESTS, wait)
        self._requests.spend(1, now)

    def check_tokens(self, now: float) -> None:
        if self._left_of_budgets() <= self._parts * self.pending_tokens:
            raise self.refusal(Limit.PENDING, 1)
        if wait := self.tokens.seconds_until_open(now):
            raise self.refusal(Limit.TOKENS, wait)

    def charge(self, tokens: int, now: float) -> None:
        """A negative count is a refund."""
        self.tokens.spend(tokens, now)
        self.pending_tokens += tokens
        self.unshared_tokens += tokens

    def standing(self, asks: Sequence[int]) -> Standing:
        tokens, self.unshared_tokens = self.unshared_tokens, 0
        return Standing(self.name, self._limits, self.admitted_requests, self.pending_tokens, tokens, asks)

    def adopt(self, verdicts: Verdicts, now: float) -> None:
        """For its answers' headers, and as the place to go on from if the store goes down."""
        self.tokens.adopt(verdicts.tokens + self.unshared_tokens, now)
        self._requests.adopt(verdicts.requests, now)

    def refusal(self, limit: Limit, wait: float) -> RefusalError:
        if limit in (Limit.DAY, Limit.MONTH):
            end = Period(limit).end_after(budget.today())
            message = (
                f"tenant {self.name} has used its budget of {self._limits.get(limit)} tokens a {limit},"
                f" which resets at {end:%Y-%m-%dT%H:%M:%SZ}"
            )
            return RefusalError(
                429, message, code="insufficient_quota", retry_after=end.timestamp() - time.time()
            )
        reached = {
            Limit.TOKENS: f"of {self.tokens.per_minute or 0:.12g} tokens a minute",
            Limit.REQUESTS: f"of {self._requests.per_minute or 0:.12g} requests a minute",
            Limit.CONCURRENCY: f"of {self._most_open} requests at once",
            Limit.PENDING: "for now, since its open requests may use the rest of its budget",
        }
        message = f"tenant {self.name} is at its limit {reached[limit]}"
        return RefusalError(429, message, code="rate_limit_exceeded", retry_after=wait)

    def _check_concurrency(self) -> None:
        if self.admitted_requests >= self._most_open:
            raise self.refusal(Limit.CONCURRENCY, 1)

    def _left_of_budgets(self) -> float:
        """Of the tighter one. It refuses if either is spent."""
        least = math.inf
        for period in (Period.MONTH, Period.DAY):
            if most := self._limits.get(period):
                least = min(least, most - self._spending.within(period.name_on(budget.today()), self._parts))
                if least <= 0:
                    raise self.refusal(Limit(period), 0)
        return least

    @property
    def _most_open(self) -> float:
        most = self._limits.get(Limit.CONCURRENCY)
        return math.ceil(most / self._parts) if most else math.inf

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


class Visit:
    """One open request."""

    def __init__(self, tenant: Tenant) -> None:
        self.tenant, self.is_admitted = tenant, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.tenant.open_requests -= 1
        self.tenant.admitted_requests -= self.is_admitted

    def admit_locally(self, now: float) -> None:
        """Again once its body has come, so that requests sent together can't all spend the same tokens."""
        self.tenant.check_tokens(now)
        if not self.is_admitted:
            self.tenant.count_request(now)
            self.note_admitted()

    def note_admitted(self) -> None:
        self.is_admitted = True
        self.tenant.admitted_requests += 1


class Tenants:
    def __init__(self, spending: Mapping[str, Spending] | None = None) -> None:
        self._spending = defaultdict(Spending) if spending is None else spending
        self._anyone = Tenant("")
        self._by_name: dict[str, Tenant] = {}
        self._configured: dict[str, Tenant] = {}
        self._by_digest = self._configured
        self._config, self._has_store = GatewayConfig(), False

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
        self._config = config
        self._by_name = {
            each.name: self._by_name.get(each.name) or Tenant(each.name, self._spending[each.name])
            for each in config.tenants
        }
        self._by_digest = self._configured = {
            digest: self._by_name[each.name] for each in config.tenants for digest in each.key_digests
        }
        self._set_limits(now)

    def share(self, has_store: bool, now: float) -> None:
        if has_store != self._has_store:
            self._has_store = has_store
            self._set_limits(now)

    def _set_limits(self, now: float) -> None:
        for each in self._config.tenants:
            self._by_name[each.name].configure(each, self._config.replicas, now, has_store=self._has_store)

    def identify(self, authorization: str, api_key: str = "") -> Tenant | None:
        """Looks up a digest, so the time that it takes says nothing of any key."""
        if not self._by_name:
            return self._anyone
        scheme, _, key = authorization.partition(" ")
        key = key if scheme.lower() == "bearer" else api_key  # Anthropic's clients send X-Api-Key
        return self._by_digest.get(key_digest(key.strip())) if key else None
