"""Shares something scarce among tenants: by priority, and then in turns."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from functools import partial

from setpoint_engine.server.sharing.caller import Caller


class Gate:
    """No class waits for a lower one, and a claim that is too large goes alone.

    So each class can take the total past the capacity by one claim, and no further.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._held: Counter[Caller] = Counter()
        # In the order of their turns.
        self._lines: dict[Caller, deque[tuple[int, asyncio.Future[None]]]] = {}

    async def take(self, caller: Caller, amount: int) -> Callable[[], None]:
        """Returns what gives it back."""
        turn = asyncio.get_running_loop().create_future()
        self._lines.setdefault(caller, deque()).append((amount, turn))
        self._let_in()
        try:
            await turn
        except asyncio.CancelledError:
            self._give_back(caller, 0 if turn.cancelled() else amount)
            raise
        return partial(self._give_back, caller, amount)

    def _give_back(self, caller: Caller, amount: int) -> None:
        self._held -= Counter({caller: amount})
        if caller in self._lines:  # it has had its turn
            self._lines[caller] = self._lines.pop(caller)
        self._let_in()

    def _let_in(self) -> None:
        while caller := self._next():
            amount, turn = self._lines[caller].popleft()
            if line := self._lines.pop(caller):
                self._lines[caller] = line
            if not turn.cancelled():
                self._held[caller] += amount
                turn.set_result(None)

    def _next(self) -> Caller | None:
        for caller in sorted(self._lines, key=lambda each: each.priority or 0):
            amount, turn = self._lines[caller][0]
            if turn.cancelled():
                return caller
            own = sum(held for each, held in self._held.items() if each.tenant == caller.tenant)
            if caller.tenant and own and own + amount > self._capacity / 2:
                continue  # the other half is for other tenants
            has_rivals = any(each.rank <= caller.rank for each in self._held)
            # Those behind wait too, or small claims would keep a large one out for ever.
            return None if has_rivals and self._held.total() + amount > self._capacity else caller
        return None
