"""Images travel as uint8, a quarter of the bytes, and are normalised on the device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hvdclip.models.base import Collated

# Past this ratio of its sides, hvdclip crops an image: a library would scale all of it up first.
LONGEST_STRIP = 64


def collate_pixels(images: Sequence[np.ndarray]) -> Collated:
    return {"pixels": torch.from_numpy(np.stack(images))}


class PixelScaler:
    def __init__(self, mean: Sequence[float] | float, std: Sequence[float] | float) -> None:
        both = np.stack([np.broadcast_to(x, 3) for x in (mean, std)]).astype(np.float64)
        self._statistics = torch.from_numpy(both * 255).view(2, 3, 1, 1)

    def __call__(self, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        """uint8 [rows, h, w, 3] to normalised [rows, 3, h, w]."""
        self._statistics = self._statistics.to(pixels.device)
        mean, std = self._statistics.to(dtype)
        return pixels.permute(0, 3, 1, 2).contiguous().to(dtype).sub_(mean).div_(std)
