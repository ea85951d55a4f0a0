"""How many sequences each tenant has in the engines, against its share of those that its class has."""

from collections import Counter, defaultdict

from setpoint_gateway.config import PriorityClass
from setpoint_gateway.tenancy.tenants import Tenant


class FairShare:
    def __init__(self) -> None:
        self._held: Counter[Tenant] = Counter()
        self._counted_as: dict[Tenant, tuple[PriorityClass, float]] = {}  # its config may change meanwhile
        self._sequences: Counter[PriorityClass] = Counter()
        self._weights: defaultdict[PriorityClass, float] = defaultdict(float)

    def change(self, tenant: Tenant, sequences: int) -> None:
        before = self._held.pop(tenant, 0)
        if before:
            kind, weight = self._counted_as.pop(tenant)
            self._sequences[kind] -= before
            self._weights[kind] = self._weights[kind] - weight if self._sequences[kind] else 0
        if after := before + sequences:
            self._held[tenant], self._counted_as[tenant] = after, (tenant.priority_class, tenant.weight)
            self._sequences[tenant.priority_class] += after
            self._weights[tenant.priority_class] += tenant.weight

    def is_within_share(self, tenant: Tenant, asked: int) -> bool:
        """Once it has these too, rounding its share up."""
        return self._held[tenant] + asked - 1 < self._share(tenant)

    def has_share(self, tenant: Tenant) -> bool:
        return self._held[tenant] >= max(1, self._share(tenant))

    def _share(self, tenant: Tenant) -> float:
        kind, own = tenant.priority_class, 0 if tenant in self._held else tenant.weight
        weights = max(tenant.weight, self._weights[kind] + own)
        return round(tenant.weight / weights * self._sequences[kind], 6)  # a running sum of weights drifts
