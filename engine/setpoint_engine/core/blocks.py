"""A pool of KV block ids, with reference counts and an LRU cache of blocks by content hash."""

from collections import OrderedDict


class BlockPool:
    """`limit` bounds how many blocks hold memory, whatever their ids, so shrinking moves nothing."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._references: dict[int, int] = {}
        self._free: list[int] = []  # touched before, so reused first
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unused, oldest first
        self._given_back: list[int] = []
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._references)

    @property
    def resident(self) -> int:
        return len(self._references) + len(self._free) + len(self._evictable)

    def references(self, block: int) -> int:
        return self._references.get(block, 0)

    def lookup(self, content_hash: bytes) -> int | None:
        return self._block_of.get(content_hash)

    def allocate(self) -> int:
        if self._free:
            block = self._free.pop()
        elif self._evictable and self.resident >= self.limit:
            block = self._evict()
        else:
            block = self._given_back.pop() if self._given_back else self.resident
        self._references[block] = 1
        return block

    def share(self, block: int) -> None:
        self._evictable.pop(block, None)
        self._references[block] = self.references(block) + 1

    def publish(self, block: int, content_hash: bytes) -> None:
        if content_hash not in self._block_of:
            self._block_of[content_hash] = block
            self._hash_of[block] = content_hash

    def release(self, block: int) -> None:
        self._references[block] -= 1
        if self._references[block] == 0:
            del self._references[block]
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._free.append(block)

    def trim(self) -> list[int]:
        """Takes unused blocks out until the pool is within its limit. Their memory is to be given back."""
        if self.resident <= self.limit:
            return []
        surplus = min(self.resident - self.limit, self.resident - self.used)
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(surplus)]
        self._given_back += blocks
        return blocks

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block
