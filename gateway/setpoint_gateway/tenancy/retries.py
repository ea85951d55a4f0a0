"""Whether a request that an engine has failed may go to another. It may itself be what they fail on."""

from dataclasses import dataclass

_MOST_ATTEMPTS, _MOST_CRASHES = 3, 2
_FULL_BUDGET, _REFILL = 10.0, 0.1


class RetryBudget:
    """A tenant's. A retry that fails too spends it, and each answer refills it a little."""

    def __init__(self) -> None:
        self.left = _FULL_BUDGET

    def refill(self) -> None:
        self.left = min(_FULL_BUDGET, self.left + _REFILL)


@dataclass
class Attempts:
    """Those that an engine took, and failed. One that it turned away unread costs nothing."""

    budget: RetryBudget
    failed: int = 0
    crashes: int = 0  # its engine went away meanwhile

    def note_failure(self, *, is_crash: bool) -> None:
        self.budget.left = max(0, self.budget.left - bool(self.failed))
        self.failed, self.crashes = self.failed + 1, self.crashes + is_crash

    @property
    def may_go_on(self) -> bool:
        """Nearly all the requests that an engine dies with are blameless, so they need no budget."""
        is_within_limits = self.failed < _MOST_ATTEMPTS and self.crashes < _MOST_CRASHES
        return is_within_limits and (self.budget.left >= 1 or self.failed == self.crashes)
