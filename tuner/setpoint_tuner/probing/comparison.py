"""Measures settings on one engine, in turns and on the same traffic. It can go on in a later loan."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial

from setpoint_engine.core.knobs import Knobs
from setpoint_tuner.load.capacity import Subject, burst_rate, measure
from setpoint_tuner.load.client import Sample
from setpoint_tuner.load.script import Script
from setpoint_tuner.load.search import Search
from setpoint_tuner.probing.loan import Loan, NeededBackError
from setpoint_tuner.probing.ranking import result_of
from setpoint_tuner.probing.state import Setting
from setpoint_tuner.slo import Slo

BURST_REQUESTS = 32
_PAUSE_SECONDS = 5  # for the control loop to tell a moment's crowd from a rise in the load
_MOST_FRUITLESS_LOANS = 8


@dataclass(frozen=True)
class Entry:
    name: str
    knobs: Knobs
    predicted: float | None  # the twin's capacity, where its search starts
    script: Script


class Comparison:
    def __init__(
        self,
        entries: Sequence[Entry],
        tokens_per_request: float,
        slo: Slo,
        seconds: float,
        tell: Callable[[str], None],
    ) -> None:
        self._entries, self._tokens, self._slo, self._seconds = entries, tokens_per_request, slo, seconds
        self._tell = tell
        self._searches: dict[str, Search] = {}

    async def measure(self, loan: Loan) -> list[Setting]:
        # Whichever lost a slice to the end of the last loan goes first.
        entries = sorted(self._entries, key=lambda each: self._slices_of(each.name))
        subjects = {each.name: await self._subject(each, loan) for each in entries}

        def tell(subject: Subject, _: list[Sample]) -> None:
            name, slices = next(name for name in subjects if subjects[name] is subject), subject.search.slices
            verdict, load = (
                "held" if slices[-1].holds(self._slo) else "missed",
                slices[-1].rate * self._tokens,
            )
            self._tell(f"Slice {len(slices)} of {name} {verdict} at {load:,.0f} tokens/s.")

        self._tell(f"Measuring {' and '.join(each.name for each in self._entries)}.")
        await measure(list(subjects.values()), tell)
        return [
            result_of(each.name, each.knobs, self._searches[each.name], self._tokens, each.predicted)
            for each in self._entries
        ]

    async def measure_between_crowds(
        self, borrow: Callable[[int], AbstractAsyncContextManager[Loan]]
    ) -> list[Setting]:
        """A fleet may need its spare replica for a moment. That costs only the slice that was running."""
        began, loans, fruitless = time.monotonic(), 0, 0
        while True:
            loans, before = loans + 1, sum(map(self._slices_of, self._searches))
            try:
                async with borrow(loans) as loan:
                    return await self.measure(loan)
            except NeededBackError:
                fruitless = 0 if sum(map(self._slices_of, self._searches)) > before else fruitless + 1
                if fruitless == _MOST_FRUITLESS_LOANS:
                    raise
            for search in self._searches.values():
                search.longest_slice = (time.monotonic() - began) / loans / 2
            self._tell("Pausing, since users needed the replica for a moment.")
            await asyncio.sleep(_PAUSE_SECONDS)

    def _slices_of(self, name: str) -> int:
        return len(self._searches[name].slices) if name in self._searches else 0

    async def _subject(self, entry: Entry, loan: Loan) -> Subject:
        take_turn = partial(loan.set_knobs, entry.knobs)
        if entry.name not in self._searches:
            await take_turn()
            start = (
                entry.predicted / self._tokens
                if entry.predicted
                else await burst_rate(loan.client(), entry.script, BURST_REQUESTS)
            )
            self._searches[entry.name] = Search(self._slo, start, self._seconds)
        return Subject(loan.client(), entry.script, self._searches[entry.name], take_turn)
