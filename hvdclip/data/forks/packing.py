"""Takes a loader's result to the training process: arrays in a segment, and the rest pickled."""

from __future__ import annotations

import contextlib
import io
import mmap
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

# Less than this goes through the pipe, so that thousands of small batches need no open files.
FEWEST_SHARED_BYTES = 1 << 20
_ALIGNMENT = 64

_writer: ContextVar[SegmentWriter | None] = ContextVar("writer", default=None)


def stack(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """`np.stack` of one type. In a loader process, it writes straight into the shared memory."""
    writer, first = _writer.get(), np.asarray(arrays[0])
    if writer is None or len(arrays) * first.nbytes < FEWEST_SHARED_BYTES:
        return np.stack(arrays)
    out = writer.allocate(len(arrays) * first.nbytes).view(first.dtype)
    return np.stack(arrays, out=out.reshape(len(arrays), *first.shape), casting="no")


@dataclass(frozen=True)
class Packed:
    pickled: bytes
    buffers: Sequence[slice | bytearray]
    """Each array's place in the segment, or else its bytes."""

    @property
    def nbytes(self) -> int:
        sizes = (x.stop - x.start if isinstance(x, slice) else len(x) for x in self.buffers)
        return len(self.pickled) + sum(sizes)

    @property
    def is_shared(self) -> bool:
        return any(isinstance(x, slice) for x in self.buffers)

    def unpack(self, open_segment: Callable[[], np.ndarray]) -> Any:
        """Its arrays are views of the segment."""
        memory = open_segment() if self.is_shared else np.empty(0)
        buffers = [memory[x] if isinstance(x, slice) else x for x in self.buffers]
        return pickle.loads(self.pickled, buffers=buffers)


class SegmentWriter:
    """A loader's side of a segment, which it extends as needed."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._used = descriptor, 0
        # Arrays may still lie in the shorter mappings of the same pages.
        self._mappings: list[np.ndarray] = []

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """By `stack`. The descriptor is closed afterwards."""
        token = _writer.set(self)
        try:
            yield
        finally:
            _writer.reset(token)
            os.close(self._descriptor)

    def allocate(self, nbytes: int) -> np.ndarray:
        self._reserve(nbytes)
        start, self._used = self._used, self._used + _rounded_up(nbytes, _ALIGNMENT)
        return self._mappings[-1][start : start + nbytes]

    def pack(self, result: Any) -> Packed:
        buffers: list[pickle.PickleBuffer] = []
        _TensorPickler(pickled := io.BytesIO(), 5, buffer_callback=buffers.append).dump(result)
        arrays = [np.frombuffer(x.raw(), np.uint8) for x in buffers]
        outside = [x for x in arrays if self._place_of(x) is None]
        missing = sum(_rounded_up(len(x), _ALIGNMENT) for x in outside)
        if self._used + missing < FEWEST_SHARED_BYTES:
            return Packed(pickled.getvalue(), [bytearray(x.data) for x in arrays])
        self._reserve(missing)
        return Packed(pickled.getvalue(), [self._place_of(x) or self._add(x) for x in arrays])

    def _add(self, array: np.ndarray) -> slice:
        start = self._used
        self.allocate(len(array))[:] = array
        return slice(start, start + len(array))

    def _place_of(self, array: np.ndarray) -> slice | None:
        for mapping in self._mappings:
            if 0 <= (start := array.ctypes.data - mapping.ctypes.data) < len(mapping):
                return slice(start, start + len(array))
        return None

    def _reserve(self, nbytes: int) -> None:
        end = self._used + nbytes
        if self._mappings and end <= len(self._mappings[-1]):
            return
        if os.fstat(self._descriptor).st_size < end:
            # With room for longer captions, since a segment that grows must be pinned again.
            os.ftruncate(self._descriptor, _rounded_up(end + end // 16, mmap.PAGESIZE))
        pages = mmap.mmap(self._descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self._mappings.append(np.frombuffer(pages, np.uint8))


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class _TensorPickler(pickle.Pickler):
    """torch would send all the storage that a tensor views, which may be the whole dataset."""

    def reducer_override(self, thing: Any) -> Any:
        if (torch := sys.modules.get("torch")) is None or type(thing) is not torch.Tensor:
            return NotImplemented
        if thing.layout != torch.strided or not thing.numel():
            return NotImplemented
        dense = thing.detach().cpu().resolve_conj().resolve_neg().contiguous()
        raw = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
        return _tensor, (raw, thing.dtype, tuple(thing.shape))


def _tensor(raw: np.ndarray, dtype: Any, shape: tuple[int, ...]) -> Any:
    import torch

    return torch.from_numpy(raw).view(dtype).view(shape)
