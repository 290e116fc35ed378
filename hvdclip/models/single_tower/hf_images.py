"""transformers' image processors, in the two parts that a backbone's tower takes."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from hvdclip.models.single_tower.images import Preprocessing

_SHAPE_STEPS = ("do_resize", "do_center_crop")
# EfficientNet's processor normalises twice, and MobileViT's gives BGR.
_VALUE_STEPS = ("do_rescale", "do_normalize", "include_top", "do_flip_channel_order")


class ProcessorPreprocessing(Preprocessing):
    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self.is_bgr = bool(getattr(processor, "do_flip_channel_order", False))

    def whole(self, image: Image.Image) -> Tensor:
        return self._apply(image, without=())

    def fit(self, image: Image.Image) -> np.ndarray:
        pixels = self._apply(image, without=_VALUE_STEPS).permute(1, 2, 0)
        return pixels.numpy().astype(np.uint8, order="C")

    def normalise(self, image: Image.Image) -> Tensor:
        return self._apply(image, without=_SHAPE_STEPS)

    def _apply(self, image: Image.Image, *, without: tuple[str, ...]) -> Tensor:
        off = {step: False for step in without if getattr(self._processor, step, False)}
        return self._processor(image, return_tensors="pt", **off)["pixel_values"][0]
