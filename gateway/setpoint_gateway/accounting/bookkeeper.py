"""Keeps the store up to date, and asks it about requests of tenants that have limits.

One update is under way at a time, and carries all that has happened since the last. So none overtakes
another, and a busy gateway makes few calls.
"""

import asyncio
import logging
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from setpoint_gateway.accounting.ledger import Ledger
from setpoint_gateway.accounting.opening import open_store
from setpoint_gateway.accounting.store import Account, Receipt, Store, StoreError, Update, Used
from setpoint_gateway.config import StoreConfig
from setpoint_gateway.tenancy import budget
from setpoint_gateway.tenancy.standing import Verdicts
from setpoint_gateway.tenancy.tenants import Limit, Tenant, Tenants, Visit

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 0.25  # the most of ended requests that a killed gateway loses
HEARTBEAT_SECONDS = 1.0
_SECOND_LOOK_SECONDS = 0.03  # for another gateway to report a request that has just ended


class _Ask(NamedTuple):
    visit: Visit
    tokens: int
    on_admission: Callable[[], None]
    answer: asyncio.Future[tuple[str, float] | None]  # None if the store didn't say


class Bookkeeper:
    def __init__(self, ledger: Ledger, tenants: Tenants, prices: Callable[[], Mapping[str, float]]) -> None:
        self.store: Store | None = None
        self.problem: str | None = None  # why the store can't be written
        self.is_settled = asyncio.Event()  # the store has been tried, if there is one
        self._ledger, self._tenants, self._prices = ledger, tenants, prices
        self._wanted: StoreConfig | None = None
        self._opened: StoreConfig | None = None
        self._gateway, self._sequence = secrets.token_hex(8), 0
        self._has_moved = False  # to an address whose store may or may not be the last one
        self._confirmed = 0  # the last update with usage in it that the store took
        self._written_at, self._totals_at, self._day = time.monotonic(), -math.inf, budget.today()
        self._asks: defaultdict[Tenant, list[_Ask]] = defaultdict(list)
        self._asked: defaultdict[Tenant, list[_Ask]] = defaultdict(list)  # in the update that is under way
        self._changed: set[Tenant] = set()
        self._is_wanted_now = asyncio.Event()

    @property
    def unwritten(self) -> Mapping[Account, Used]:
        return self._ledger.unwritten if self.store else {}

    def configure(self, config: StoreConfig | None) -> None:
        self._wanted = config
        self._is_wanted_now.set()

    def note_end(self, visit: Visit) -> None:
        """The store hears at once, since its client may be taking its next request to another gateway."""
        if visit.is_admitted:
            self._note_change(visit.tenant)

    def _note_change(self, tenant: Tenant) -> None:
        if tenant.is_shared:
            self._changed.add(tenant)
            self._is_wanted_now.set()

    async def admit(self, visit: Visit, tokens: int, on_admission: Callable[[], None]) -> None:
        """Or raises RefusalError. `on_admission` charges those tokens, before any other request is judged."""
        tenant, limit, wait = visit.tenant, "", 0.0
        for pause in (0, _SECOND_LOOK_SECONDS):
            if pause:
                await asyncio.sleep(pause)
            if not (verdict := await self._ask(visit, tokens, on_admission)):
                visit.admit_locally(time.monotonic())
                on_admission()
                return
            limit, wait = verdict
            if limit not in (Limit.CONCURRENCY, Limit.PENDING):
                break
        if limit:
            raise tenant.refusal(Limit(limit), wait)

    async def run(self) -> None:
        try:
            while True:
                self._is_wanted_now.clear()
                await self._follow_config()
                try:
                    await self._update()
                except StoreError as error:
                    self._note_failure(error)
                self.is_settled.set()
                with suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_SECONDS if self.problem else FLUSH_SECONDS):
                        await self._is_wanted_now.wait()
        finally:
            if self.store:
                await self.store.close()

    async def _ask(
        self, visit: Visit, tokens: int, on_admission: Callable[[], None]
    ) -> tuple[str, float] | None:
        if visit.is_admitted or not visit.tenant.is_shared:
            return None
        ask = _Ask(visit, tokens, on_admission, asyncio.get_running_loop().create_future())
        self._asks[visit.tenant].append(ask)
        self._note_change(visit.tenant)
        return await ask.answer

    async def _follow_config(self) -> None:
        if (wanted := self._wanted) == self._opened:
            return
        self._stop_sharing()
        if self.store:
            await self.store.close()
        self.store, self.problem, self._totals_at = open_store(wanted) if wanted else None, None, -math.inf
        self._opened, self._written_at = wanted, time.monotonic()
        self._has_moved = self._sequence > 0

    async def _introduce(self, store: Store) -> None:
        """The same store may have taken a write whose answer was lost. Another needs what is unwritten."""
        empty = Update(self._gateway, 0, self._day.isoformat(), {}, {}, 0, [], wants_totals=False)
        if (await store.write(empty)).last_sequence:
            self._ledger.send_all_again()
        else:
            self._gateway, self._confirmed = secrets.token_hex(8), 0
            self._ledger.drop_written()
        self._has_moved = False

    async def _update(self) -> None:
        now = time.monotonic()
        if (day := budget.today()) != self._day:
            self._day, self._totals_at = day, -math.inf
            self._ledger.forget_before_yesterday(day, is_kept=bool(self.store))
        is_heartbeat = bool(self.problem) or now - self._totals_at >= HEARTBEAT_SECONDS
        if not (self.store and (is_heartbeat or self._changed or not self._ledger.is_written)):
            return
        if self._has_moved:
            await self._introduce(self.store)
        # The store forgets a gateway's open requests unless it hears of them again.
        busy = (each for each in self._tenants.all if each.is_shared and each.open_requests)
        tenants, self._changed = list(self._changed.union(busy if is_heartbeat else ())), set()
        self._asked, self._asks = self._asks, defaultdict(list)
        self._sequence += 1
        update = Update(
            gateway=self._gateway,
            sequence=self._sequence,
            day=day.isoformat(),
            usage=self._ledger.unwritten,
            prices=self._prices() if is_heartbeat else {},
            seconds=now - self._written_at,
            standings=[each.standing([ask.tokens for ask in self._asked[each]]) for each in tenants],
            wants_totals=is_heartbeat,
        )
        receipt = await self.store.write(update)
        for tenant, verdicts in zip(tenants, receipt.verdicts, strict=False):
            self._answer(tenant, self._asked[tenant], verdicts)
        self._asked.clear()
        self._note_receipt(update, receipt, now)

    def _answer(self, tenant: Tenant, asks: Sequence[_Ask], verdicts: Verdicts) -> None:
        for ask, refusal in zip(asks, verdicts.refusals, strict=True):
            if ask.answer.cancelled():  # its client has hung up
                tenant.unshared_tokens -= 0 if refusal[0] else ask.tokens
                self._note_change(tenant)
                continue
            if not refusal[0]:
                ask.visit.note_admitted()
                ask.on_admission()
                tenant.unshared_tokens -= ask.tokens  # the store has charged those itself
            ask.answer.set_result(refusal)
        tenant.adopt(verdicts, time.monotonic())

    def _note_failure(self, error: StoreError) -> None:
        if not self.problem:
            logger.warning("The store can't be written, so quotas are divided and usage waits: %s", error)
        self.problem = str(error)
        self._stop_sharing()

    def _note_receipt(self, update: Update, receipt: Receipt, sent_at: float) -> None:
        self._ledger.note_written(update.usage)
        # After a failure, a write whose answer was lost may have hidden what else the store has lost.
        if self.problem or receipt.last_sequence < self._confirmed:
            logger.info("The store is back. It is being sent this gateway's recent usage again.")
            self._ledger.send_all_again()
            self._is_wanted_now.set()
        if receipt.totals is not None:
            self._ledger.note_totals(receipt.totals)
            self._totals_at = self._written_at = sent_at
        self.problem, self._confirmed = None, update.sequence if update.usage else self._confirmed
        self._tenants.share(bool(self.store and self.store.shares_quotas), time.monotonic())

    def _stop_sharing(self) -> None:
        self._tenants.share(False, time.monotonic())
        for ask in chain(*self._asked.values(), *self._asks.values()):
            if not ask.answer.done():
                ask.answer.set_result(None)
        self._asked.clear()
        self._asks.clear()
        self._changed.clear()
