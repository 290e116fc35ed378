"""Turns reads of neighbouring remote samples into one large read."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field


@dataclass
class _Block:
    size: int
    unread: int
    last_use: int = 0
    data: bytes | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class BlockCache:
    """Holds at most `capacity` bytes, and admits a block only in place of spent or idle ones.

    Plain LRU would fetch a whole block for every sample once the blocks in use outgrew it. Here
    the excess is read sample by sample, so a small cache costs requests but little bandwidth.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.held = 0
        self._served = 0
        self._blocks: OrderedDict[Hashable, _Block] = OrderedDict()
        self._lock = threading.Lock()

    def get(
        self, key: Hashable, size: int, samples: int, fetch: Callable[[], bytes]
    ) -> bytes | None:
        """The block, on behalf of one of its `samples`, or None where there is no room for it."""
        with self._lock:
            self._served += size // samples
            block = self._blocks.get(key)
            if block is None:
                if not self._make_room(size):
                    return None
                block = self._blocks[key] = _Block(size, samples)
                self.held += size
            block.unread, block.last_use = (block.unread - 1) % samples, self._served
            self._blocks.move_to_end(key, last=block.unread > 0)
        with block.lock:
            if block.data is None:
                block.data = fetch()
            return block.data

    def _make_room(self, size: int) -> bool:
        while self.held + size > self.capacity:
            oldest = next(iter(self._blocks.values()), None)
            if oldest is None or (oldest.unread and self._served - oldest.last_use < self.capacity):
                return False
            self.held -= self._blocks.popitem(last=False)[1].size
        return True
