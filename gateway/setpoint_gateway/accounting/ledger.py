"""What this gateway has counted, and how much of that its store has. Pure."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import date, timedelta
from operator import sub

from setpoint_engine.core.wire import Usage
from setpoint_gateway.accounting.store import Account, Used
from setpoint_gateway.tenancy.budget import Period, Spending

_NOTHING = Used()


class Ledger:
    def __init__(self) -> None:
        self.spending: defaultdict[str, Spending] = defaultdict(Spending)  # by tenant
        self._counted: dict[Account, Used] = {}
        self._written: dict[Account, Used] = {}
        self._to_send: set[Account] = set()

    @property
    def is_written(self) -> bool:
        return not self._to_send

    @property
    def unwritten(self) -> dict[Account, Used]:
        return {account: self._counted[account] for account in self._to_send}

    def record(self, day: date, tenant: str, model: str, deployment: str, usage: Usage) -> None:
        account, added = Account(day.isoformat(), tenant, model, deployment), Used(1, *usage)
        self._counted[account] = Used(
            *map(sum, zip(self._counted.get(account, _NOTHING), added, strict=True))
        )
        self._to_send.add(account)
        for period in Period:
            self.spending[tenant].unsent[period.name_on(day)] += added.tokens

    def note_written(self, usage: Mapping[Account, Used]) -> None:
        for account, used in usage.items():
            tokens, spending = (
                used.tokens - self._written.get(account, _NOTHING).tokens,
                self.spending[account.tenant],
            )
            for period in Period:
                name = period.name_on(date.fromisoformat(account.day))
                spending.unsent[name] -= tokens
                spending.recorded[name] += tokens
            self._written[account] = used
            if self._counted[account] == used:
                self._to_send.discard(account)

    def note_totals(self, totals: Mapping[str, Mapping[str, int]]) -> None:
        for tenant in {*self.spending, *(name for each in totals.values() for name in each)}:
            recorded = {period: by_tenant.get(tenant, 0) for period, by_tenant in totals.items()}
            self.spending[tenant].recorded = Counter(recorded)

    def drop_written(self) -> None:
        rest = (
            (each, map(sub, used, self._written.get(each, _NOTHING))) for each, used in self._counted.items()
        )
        self._counted = {account: used for account, counts in rest if any(used := Used(*counts))}
        self._written, self._to_send = {}, set(self._counted)

    def send_all_again(self) -> None:
        """To a store that has lost some of it."""
        self._to_send = set(self._counted)

    def forget_before_yesterday(self, today: date, *, is_kept: bool) -> None:
        """What `is_kept` in a store stays until it has been written."""
        oldest, needed = (today - timedelta(1)).isoformat(), self._to_send if is_kept else set()
        for account in [each for each in self._counted if each.day < oldest and each not in needed]:
            del self._counted[account]
            self._written.pop(account, None)
            self._to_send.discard(account)
        for spending in self.spending.values():
            spending.unsent = +spending.unsent
