"""Budgets of tokens for a day or a month, in UTC. Each period has its own name, so nothing is reset."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from enum import StrEnum


def today() -> date:
    return datetime.now(UTC).date()


class Period(StrEnum):
    DAY = "day"
    MONTH = "month"

    def name_on(self, day: date) -> str:
        return day.isoformat() if self is Period.DAY else day.isoformat()[:7]

    def end_after(self, day: date) -> datetime:
        following = (
            day + timedelta(1) if self is Period.DAY else (day.replace(day=1) + timedelta(31)).replace(day=1)
        )
        return datetime(following.year, following.month, following.day, tzinfo=UTC)


@dataclass
class Spending:
    """One tenant's tokens, by the period's name."""

    recorded: Counter[str] = field(default_factory=Counter)  # by all gateways, as the store last said
    unsent: Counter[str] = field(default_factory=Counter)  # by this one, since

    def within(self, period: str, gateways: int) -> int:
        """Each of the gateways that can't hear from the others supposes that they spend as it does."""
        return self.recorded[period] + gateways * self.unsent[period]
