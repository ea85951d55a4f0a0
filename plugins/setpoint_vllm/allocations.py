"""Stands between vLLM's scheduler and its KV cache, to see when an allocation fails and to make one fail."""

from collections.abc import Callable
from typing import Any


class Allocations:
    def __init__(self, manager: Any) -> None:
        self.has_failed = False  # in this step, for want of blocks
        self._refuses_next = False
        manager.allocate_slots = self._refusing(self._watched(manager.allocate_slots))
        if hasattr(manager, "can_fit_full_sequence"):  # older releases ask this first
            manager.can_fit_full_sequence = self._watched(manager.can_fit_full_sequence)

    def begin_step(self, *, refuse_first: bool) -> None:
        self.has_failed, self._refuses_next = False, refuse_first

    def _watched(self, ask: Callable[..., object]) -> Callable[..., object]:
        def watched(*arguments: Any, **options: Any) -> object:
            answer = ask(*arguments, **options)
            self.has_failed |= answer is None or answer is False
            return answer

        return watched

    def _refusing(self, allocate: Callable[..., object]) -> Callable[..., object]:
        def refusing(*arguments: Any, **options: Any) -> object:
            refuses, self._refuses_next = self._refuses_next, False
            return None if refuses else allocate(*arguments, **options)

        return refusing
