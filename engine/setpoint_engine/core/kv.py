"""Each request's block table: allocation, prefix hits, and swapping."""

from array import array
from hashlib import blake2b

from setpoint_engine.core.blocks import BlockPool
from setpoint_engine.core.config import Admission, SchedulerConfig
from setpoint_engine.core.plan import StepPlan
from setpoint_engine.core.request import Request


class KVCache:
    def __init__(self, config: SchedulerConfig, limit: int) -> None:
        self.pool = BlockPool(limit)
        self.swap_pool = BlockPool(config.swap.blocks)
        self._config = config
        self._block_size = config.memory.block_size
        self._blocks_for = config.memory.blocks_for

    def try_admit(self, request: Request, plan: StepPlan) -> bool:
        skipped = request.first_block  # it was swapped out, less the blocks behind its window
        hits = [] if skipped else self._prefix_hits(request)
        fresh = self._blocks_for(self._tokens_to_fit(request)) - len(hits) - skipped
        revived = sum(self.pool.references(block) == 0 for block in hits)
        # An empty pool takes any request: each one fitted when it was accepted.
        if self.pool.used and self.pool.used + fresh + revived > self.pool.limit:
            return False

        for block in hits:
            self.pool.share(block)
        reserved = self._blocks_for(self._tokens_to_reserve(request))
        held = hits + [self.pool.allocate() for _ in range(reserved - len(hits) - skipped)]
        request.blocks = held[-1:] * skipped + held
        request.block_ceiling = max(self.pool.limit, self._blocks_for(request.most_kv_tokens))
        plan.swap_in += list(zip(request.swapped_blocks, held, strict=False))[len(hits) :]
        self._drop_swapped(request)
        request.computed = max(request.computed, len(hits) * self._block_size)
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
        self.publish(request, since=(skipped + len(hits)) * self._block_size)
        return True

    def try_grow(self, request: Request) -> bool:
        if len(request.tokens) > len(request.blocks) * self._block_size:
            if self.pool.used >= max(self.pool.limit, request.block_ceiling):
                return False
            request.blocks.append(self.pool.allocate())
        return True

    def room_ahead(self, request: Request, tokens: int) -> int:
        """Makes room for up to so many tokens past the known ones, from blocks that no one holds."""
        needed = self._blocks_for(len(request.tokens) + tokens)
        while len(request.blocks) < needed and self.pool.used < self.pool.limit:
            request.blocks.append(self.pool.allocate())
        return min(tokens, len(request.blocks) * self._block_size - len(request.tokens))

    def publish(self, request: Request, *, since: int) -> None:
        """Offers the blocks that filled up from token `since` on to later requests."""
        if request.cache_scope is not None:
            for index in range(since // self._block_size, request.computed // self._block_size):
                self.pool.publish(request.blocks[index], self._hash(request, index))

    def preempt(self, request: Request, plan: StepPlan) -> None:
        first = request.first_block
        written = request.blocks[first : self._blocks_for(request.computed)]
        # Blocks that others hold will still be there, so recomputing wouldn't pay for them.
        shared = sum(self.pool.references(block) > 1 for block in written)
        fits = 0 < len(written) <= self.swap_pool.limit - self.swap_pool.used
        lost = request.computed - shared * self._block_size
        swaps = fits and self._config.swap.prefers_swap(blocks=len(written), tokens=lost)
        self.free(request)
        if swaps:
            request.first_block = first
            request.swapped_blocks = [self.swap_pool.allocate() for _ in written]
            plan.swap_out += zip(written, request.swapped_blocks, strict=True)
            plan.preempted_by_swap += 1
        else:
            request.computed = 0
            plan.preempted_by_recompute += 1

    def free(self, request: Request) -> None:
        # Tail first, so that eviction takes the end of a prefix before its start.
        for block in reversed(request.blocks[request.first_block :]):
            self.pool.release(block)
        request.blocks, request.first_block = [], 0
        self._drop_swapped(request)

    def _tokens_to_fit(self, request: Request) -> int:
        is_optimistic = self._config.admission is Admission.MAX_UTILIZATION
        return len(request.tokens) if is_optimistic else request.most_kv_tokens

    def _tokens_to_reserve(self, request: Request) -> int:
        """All at once, so that a prefill never runs short midway."""
        return self._tokens_to_fit(request)

    def _drop_swapped(self, request: Request) -> None:
        for block in request.swapped_blocks:
            self.swap_pool.release(block)
        request.swapped_blocks = []

    def _prefix_hits(self, request: Request) -> list[int]:
        hits: list[int] = []
        if request.cache_scope is not None and request.reads_cache:
            # The last token always runs, because its logits are needed.
            for index in range((len(request.tokens) - 1) // self._block_size):
                if (block := self.pool.lookup(self._hash(request, index))) is None:
                    break
                hits.append(block)
        return hits

    def _hash(self, request: Request, index: int) -> bytes:
        """Chained, to stand for the whole prefix. Cryptographic, because tenants choose the tokens."""
        hashes = request.block_hashes
        while len(hashes) <= index:
            start = len(hashes) * self._block_size
            digest = blake2b(hashes[-1] if hashes else request.cache_scope or b"", digest_size=16)
            digest.update(array("q", request.tokens[start : start + self._block_size]))
            hashes.append(digest.digest())
        return hashes[index]


def cache_scope(salt: str, family: int | None, adapter: int = 0) -> bytes:
    """The root of a hash chain. With a `family`, only that request's siblings can match it."""
    return blake2b(f"{family}:{adapter}:{salt}".encode(errors="surrogatepass"), digest_size=16).digest()


class WindowedKVCache(KVCache):
    """For a model whose every layer has a window: what falls behind it goes back to the pool."""

    def __init__(self, config: SchedulerConfig, limit: int, window: int) -> None:
        super().__init__(config, limit)
        self._window = window

    def publish(self, request: Request, *, since: int) -> None:
        super().publish(request, since=since)
        filled = request.computed // self._block_size * self._block_size
        if (behind := (filled + 1 - self._window) // self._block_size) > request.first_block:
            behind = min(behind, len(request.blocks) - 1)
            for block in request.blocks[request.first_block : behind]:
                self.pool.release(block)
            request.first_block = behind
            request.blocks = request.blocks[-1:] * behind + request.blocks[behind:]
