"""Which prefixes an engine has probably cached: those that were sent to it last."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence

from setpoint_gateway.demand import BLOCK_TOKENS

MOST_BLOCKS = 1 << 16


class PrefixIndex:
    def __init__(self) -> None:
        self.most_blocks = MOST_BLOCKS
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def match(self, blocks: Sequence[int]) -> int:
        """In tokens. A prefix is forgotten from its end, so the known blocks always come first."""
        return BLOCK_TOKENS * bisect_left(blocks, True, key=lambda block: block not in self._blocks)

    def add(self, blocks: Sequence[int], cache_tokens: int | None) -> None:
        for block in reversed(blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        most = min(cache_tokens // BLOCK_TOKENS, self.most_blocks) if cache_tokens else self.most_blocks
        while len(self._blocks) > most:
            self._blocks.popitem(last=False)

    def clear(self) -> None:
        self._blocks.clear()
