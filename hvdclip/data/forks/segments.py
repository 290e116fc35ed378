"""Shared memory that the training process lends to a loader for one batch.

A segment is an anonymous file. It takes no room in /dev/shm, which is small in a container, and it
goes with the last process that uses it, however that ends.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

from hvdclip.data.io.storage import allow_more_descriptors

# Page-locks the memory, and gives the function that undoes it.
Pin = Callable[[np.ndarray], Callable[[], None]]

MOST_SPARE_BYTES = 512 << 20
_FEWEST_SPARES = 2
_MFD_CLOEXEC = 1


class Segment:
    """It is empty until a loader extends it."""

    def __init__(self, rows: int) -> None:
        self.rows, self.size = rows, 0
        # conda's builds of Python lack os.memfd_create.
        self.descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"batch", _MFD_CLOEXEC)
        if self.descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        allow_more_descriptors(self.descriptor)
        self._mapping: _Mapping | None = None

    def memory(self, pin: Pin | None) -> np.ndarray:
        """A new array of all its bytes."""
        if self._mapping is None or os.fstat(self.descriptor).st_size != self.size:
            self._mapping = _Mapping(self.descriptor, pin)
            self.size = len(self._mapping.pages)
        return np.frombuffer(self._mapping.pages, np.uint8)


class _Mapping:
    def __init__(self, descriptor: int, pin: Pin | None) -> None:
        self.pages = mmap.mmap(descriptor, 0)
        if pin is not None:
            # The array keeps the pages mapped until they are unpinned.
            memory = np.frombuffer(self.pages, np.uint8)
            weakref.finalize(self, _unpin, pin(memory), memory, os.getpid()).atexit = False


def _unpin(undo: Callable[[], None], memory: np.ndarray, owner: int) -> None:
    if os.getpid() == owner:  # A fork cannot call CUDA.
        undo()


class SegmentPool:
    """Reuses segments, since new ones cost page faults and pinning. It never waits for one.

    For one thread, though the batches may be dropped in any.
    """

    def __init__(self, pin: Pin | None) -> None:
        self._pin = pin
        self._spares: list[Segment] = []
        self._returned: deque[Segment] = deque()

    def lend(self, rows: int) -> Segment:
        """A spare that was made for `rows` or somewhat more, or else a new one."""
        self._gather()
        for segment in reversed(self._spares):
            if rows <= segment.rows <= rows * 3 // 2:
                self._spares.remove(segment)
                return segment
        return Segment(rows)

    def open(self, segment: Segment) -> np.ndarray:
        """What a loader has written. The segment returns once no view of this array is left."""
        memory = segment.memory(self._pin)
        weakref.finalize(memory, _return, weakref.ref(self._returned), segment).atexit = False
        return memory

    def take_back(self, segment: Segment) -> None:
        """One that no loader uses, and that was not opened."""
        if segment.size:
            self._spares.append(segment)

    def trim(self) -> None:
        """Frees the oldest spares above the bound."""
        self._gather()
        excess = sum(x.size for x in self._spares) - MOST_SPARE_BYTES
        while excess > 0 and len(self._spares) > _FEWEST_SPARES:
            excess -= self._spares.pop(0).size

    def close(self) -> None:
        """Batches that are still held stay valid, and free their memory when they are dropped."""
        self._spares, self._returned = [], deque()

    def _gather(self) -> None:
        while self._returned:
            self._spares.append(self._returned.popleft())


def _return(place: weakref.ref[deque[Segment]], segment: Segment) -> None:
    if (returned := place()) is not None:
        returned.append(segment)
