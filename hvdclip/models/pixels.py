"""Images travel as uint8, a quarter of the bytes, and are normalised on the device."""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hvdclip.data.forks.packing import stack
from hvdclip.models.base import Collated

# Past this ratio of its sides, hvdclip crops an image: a library would scale all of it up first.
LONGEST_STRIP = 64
_CACHED_VALUES = 200_000
_ALIGNMENT = 64


def collate_pixels(images: Sequence[np.ndarray]) -> Collated:
    return {"pixels": torch.from_numpy(stack(images))}


class PixelScaler:
    def __init__(self, mean: Sequence[float] | float, std: Sequence[float] | float) -> None:
        both = np.stack([np.broadcast_to(x, 3) for x in (mean, std)]).astype(np.float64)
        self._statistics = torch.from_numpy(both * 255).view(2, 3, 1, 1)
        self._spare: deque[np.ndarray] = deque(maxlen=1)

    def __call__(self, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        """uint8 [rows, ..., h, w, 3] to normalised, contiguous [rows, ..., 3, h, w]."""
        self._statistics = self._statistics.to(pixels.device)
        mean, std = self._statistics.to(dtype)
        planes = pixels.movedim(-1, -3)
        if not pixels.is_cpu:
            return planes.to(dtype, memory_format=torch.contiguous_format).sub_(mean).div_(std)
        images, rows = self._empty(planes.shape, dtype), _rows_at_once(planes)
        for part, source in zip(images.split(rows), planes.split(rows), strict=True):
            part.copy_(source).sub_(mean).div_(std)
        return images

    def _empty(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """New pages cost as much as the arithmetic, so an unused result's memory serves again. It
        is aligned as torch would align it, since that can decide how a matrix product rounds."""
        nbytes, memory = shape.numel() * dtype.itemsize, np.empty(0, np.uint8)
        with contextlib.suppress(IndexError):
            memory = self._spare.pop()
        if not nbytes + _ALIGNMENT <= len(memory) <= 2 * nbytes + _ALIGNMENT:
            memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
        lent = np.frombuffer(memory.data, np.uint8, nbytes, -memory.ctypes.data % _ALIGNMENT)
        weakref.finalize(lent, self._spare.append, memory).atexit = False
        return torch.from_numpy(lent).view(dtype).view(shape)


def _rows_at_once(planes: Tensor) -> int:
    """Several threads take all rows at once. They wait for each other after every operation, which
    is slow while a loader has one of their cores."""
    fitting = _CACHED_VALUES // planes.shape[1:].numel()
    return max(1, fitting if torch.get_num_threads() == 1 else len(planes))
