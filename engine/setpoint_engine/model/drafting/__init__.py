"""Guesses at the tokens to come. A step checks each, so a poor guess costs time and changes no output."""

from collections.abc import Mapping
from typing import Protocol

from setpoint_engine.core.plan import StepPlan
from setpoint_engine.core.request import Request
from setpoint_engine.model.sampling.row import Sampler


class Drafter(Protocol):
    def draft(
        self, plan: StepPlan, requests: Mapping[int, Request], samplers: Mapping[int, Sampler], budget: int
    ) -> None:
        """Adds drafts to the chunks that have lookahead, which are those of `requests`.

        It is shown every plan, before that runs. `budget` is the most tokens that it may compute at once.
        """
