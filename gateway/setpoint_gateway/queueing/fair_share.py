"""How many sequences each tenant has in the engines, against its share of those that its class has."""

from collections import Counter

from setpoint_gateway.tenancy.tenants import Tenant


class FairShare:
    def __init__(self) -> None:
        self._held: Counter[Tenant] = Counter()

    def change(self, tenant: Tenant, sequences: int) -> None:
        self._held[tenant] += sequences
        if not self._held[tenant]:
            del self._held[tenant]

    def is_within_share(self, tenant: Tenant, asked: int) -> bool:
        """Once it has these too, rounding its share up."""
        return self._held[tenant] + asked - 1 < self._share(tenant)

    def has_share(self, tenant: Tenant) -> bool:
        return self._held[tenant] >= max(1, self._share(tenant))

    def _share(self, tenant: Tenant) -> float:
        peers = {tenant, *(each for each in self._held if each.priority_class is tenant.priority_class)}
        return tenant.weight / sum(each.weight for each in peers) * sum(self._held[each] for each in peers)
