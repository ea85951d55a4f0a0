"""Which conversations go to a canary."""

import random
from collections import OrderedDict

from setpoint_gateway.demand import Conversation

_OPENINGS_KEPT = 4096
_MOST_OWED = 16  # requests, which covers a burst


class Split:
    """By a hash of how a conversation opens, so that it keeps to one revision on every gateway.

    Many conversations may open with the same words, and all of those would fall on one side. So an opening
    that comes again is drawn by lot, and its later turns go by the first answer too.
    """

    def __init__(self) -> None:
        self._is_common: OrderedDict[int, bool] = OrderedDict()

    def takes(self, conversation: Conversation | None, percent: float) -> bool:
        return self._point(conversation) * 100 < percent

    def _point(self, conversation: Conversation | None) -> float:
        if conversation is None:
            return random.random()
        opening, with_answer = conversation
        if with_answer is not None:
            return (with_answer if self._is_common.get(opening) else opening) / 2**64
        is_common = self._is_common[opening] = self._is_common.pop(opening, None) is not None
        if len(self._is_common) > _OPENINGS_KEPT:
            self._is_common.popitem(last=False)
        return random.random() if is_common else opening / 2**64


class Dues:
    """The requests that a canary had no room for, and has yet to make up for.

    Stable engines share their bursts, which a lone canary can't. So one that was full takes others' requests
    later, and only what it never makes up for counts against it.
    """

    def __init__(self) -> None:
        self.owed = 0.0

    def calls_for(self, conversation: Conversation | None) -> bool:
        """A conversation that is under way stays with its revision."""
        return self.owed >= 1 and (conversation is None or conversation.with_answer is None)

    def forgive(self, requests: float) -> None:
        self.owed = max(0.0, self.owed - requests)

    def can_carry_one_more(self) -> bool:
        has_room = self.owed + 1 <= _MOST_OWED
        self.owed += has_room
        return has_room
