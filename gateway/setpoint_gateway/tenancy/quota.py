"""An allowance for each minute, refilled steadily. Use is known only afterwards, so it can go into debt."""

import math


class Quota:
    def __init__(self) -> None:
        self.per_minute: float | None = None
        self._spent = 0.0
        self._as_of = 0.0

    def set_limit(self, per_minute: float | None, now: float) -> None:
        """A debt stays, but use that was within the old limit never becomes one."""
        spent = self._spent_at(now)
        debt = max(0, spent - self._most)
        self.per_minute = per_minute
        self._spent, self._as_of = min(spent, self._most + debt) if per_minute else 0, now

    def spend(self, amount: float, now: float) -> None:
        """A negative amount is a refund."""
        self._spent = max(0, self._spent_at(now) + amount) if self.per_minute else 0
        self._as_of = now

    def divide(self, ratio: float, now: float) -> None:
        """Both the limit and what is spent of it, as the gateway's part of them changes."""
        self._spent, self._as_of = self._spent_at(now) / ratio, now
        self.per_minute = self.per_minute and self.per_minute / ratio

    def adopt(self, spent: float, now: float) -> None:
        self._spent, self._as_of = max(0, spent) if self.per_minute else 0, now

    def seconds_until_open(self, now: float) -> float:
        if not self.per_minute:
            return 0
        return max(0, self._spent_at(now) + 1 - self._most) * 60 / self.per_minute

    def headers(self, unit: str, now: float) -> dict[str, str]:
        """OpenAI's. `reset` is the time until the whole allowance is back."""
        if not self.per_minute:
            return {}
        spent = self._spent_at(now)
        minutes, seconds = divmod(math.ceil(spent * 60 / self.per_minute), 60)
        return {
            f"x-ratelimit-limit-{unit}": str(int(self._most)),
            f"x-ratelimit-remaining-{unit}": str(max(0, int(self._most - spent))),
            f"x-ratelimit-reset-{unit}": f"{minutes}m{seconds}s" if minutes else f"{seconds}s",
        }

    @property
    def _most(self) -> float:
        """One gateway's part of a small quota may be less than one a minute."""
        return max(1, self.per_minute or 0)

    def _spent_at(self, now: float) -> float:
        return max(0, self._spent - (now - self._as_of) * (self.per_minute or 0) / 60)
