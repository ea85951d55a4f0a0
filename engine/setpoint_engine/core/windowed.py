"""Block tables for a model whose every layer has a window: what falls behind it goes back to the pool."""

from setpoint_engine.core.config import SchedulerConfig
from setpoint_engine.core.kv import KVCache
from setpoint_engine.core.request import Request


class WindowedKVCache(KVCache):
    def __init__(self, config: SchedulerConfig, limit: int, window: int) -> None:
        super().__init__(config, limit)
        self._window = window

    def publish(self, request: Request, *, since: int) -> None:
        super().publish(request, since=since)
        # Only as a block fills, which is when a decode that coasts is next looked at.
        filled = request.computed // self._block_size * self._block_size
        if (behind := (filled + 1 - self._window) // self._block_size) > request.first_block:
            behind = min(behind, len(request.blocks) - 1)
            for block in request.blocks[request.first_block : behind]:
                self.pool.release(block)
            request.first_block = behind
            request.blocks = request.blocks[-1:] * behind + request.blocks[behind:]
