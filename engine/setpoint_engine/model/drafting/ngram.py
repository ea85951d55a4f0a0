"""Drafts what followed the last few tokens when they were last seen, in the prompt or the output."""

from collections.abc import Mapping
from itertools import cycle, islice

from setpoint_engine.core.plan import StepPlan
from setpoint_engine.core.request import Request
from setpoint_engine.model.sampling.row import Sampler

# A short match is often chance, so a draft is at most this many times as long as its match.
_DRAFT_FOR_MATCH = 2


class NgramDrafter:
    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._texts: dict[int, str] = {}  # a character for each token, since strings are quick to search

    def draft(
        self, plan: StepPlan, requests: Mapping[int, Request], samplers: Mapping[int, Sampler], budget: int
    ) -> None:
        before, self._texts = self._texts, {}
        for chunk in plan.chunks:
            text = before.get(chunk.request_id, "")
            if request := requests.get(chunk.request_id):
                text += "".join(map(chr, request.tokens[len(text) :]))
                for letter in self._continuation(text, chunk.lookahead):
                    plan.add_draft(chunk, ord(letter))
            self._texts[chunk.request_id] = text

    def _continuation(self, text: str, most: int) -> str:
        """After the latest of the longest matches."""
        matched, end = 0, len(text) - 1
        for length in range(self._shortest, min(self._longest, end) + 1):
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            matched, end = length, start + length
        # What runs into the end is a repetition, and is taken to go on.
        return "".join(islice(cycle(text[end : end + most]), min(most, _DRAFT_FOR_MATCH * matched)))
