"""An image tower that sees exactly the pixels that its own library would give it.

A library's preprocessing first scales and crops, and then maps each value of each channel to a
float. The loader does the first and sends uint8. The device looks the second up in a table that
the library has filled, since other arithmetic would round differently.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from hvdclip.data.batch import Transform
from hvdclip.data.modalities.image import ImageTransform
from hvdclip.data.modalities.image_augmentation import Augmentation
from hvdclip.errors import UserError
from hvdclip.models.base import Collated, Tower
from hvdclip.models.pixels import LONGEST_STRIP, collate_pixels

_TRIAL_SHAPES = ((90, 130, 3), (310, 170, 3))


class Preprocessing(ABC):
    """A library's evaluation transform, whole and in its two parts. It takes RGB images."""

    is_bgr = False
    is_grey = False

    @abstractmethod
    def whole(self, image: Image.Image) -> Tensor:
        """[channels, h, w], as the network takes it."""

    @abstractmethod
    def fit(self, image: Image.Image) -> np.ndarray:
        """Scaled and cropped, as uint8 [h, w, 3]."""

    @abstractmethod
    def normalise(self, image: Image.Image) -> Tensor:
        """What `whole` does after `fit`."""


@dataclass(frozen=True)
class _LibraryTransform(ImageTransform):
    library: Any = field(default=None, repr=False, compare=False)

    def transform(self, image: Image.Image, random: Random | None) -> np.ndarray:
        if random is not None or max(image.size) > LONGEST_STRIP * min(image.size):
            return super().transform(image, random)
        return self.library.fit(image.convert("RGB"))

    def __call__(self, content: Any, random: Random | None) -> np.ndarray:
        pixels = super().__call__(content, random)
        if random is not None and self.library.is_grey:
            return np.array(Image.fromarray(pixels).convert("L").convert("RGB"))
        return pixels


class BackboneImageTower(Tower):
    modality = "image"

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing,
        pool: Callable[[nn.Module, Tensor], Tensor],
        pooling: str,
    ) -> None:
        self._network, self._preprocessing = network, preprocessing
        self._pool, self.pooling = pool, pooling
        ramp = Image.fromarray(np.arange(256, dtype=np.uint8).reshape(16, 16)).convert("RGB")
        self._table = preprocessing.normalise(ramp).flatten(1)
        images = trial_images()
        fitted = list(map(preprocessing.fit, images))
        self._size = fitted[0].shape[0], fitted[0].shape[1]
        if len({x.shape for x in fitted}) > 1:
            raise UserError(
                "the model's image processor gives images of any size. Set do_center_crop and "
                "crop_size in its preprocessor_config.json."
            )
        theirs = torch.stack(list(map(preprocessing.whole, images)))
        ours = self._look_up(collate_pixels(fitted)["pixels"]) if self._fits(theirs) else None
        if ours is None or not torch.allclose(ours, theirs, atol=1e-6):
            raise UserError(
                "the model's image processor does more than scale, crop and normalise, which is "
                "unsupported. Save its features yourself, and give the .npy files to `probe`."
            )

    def _fits(self, theirs: Tensor) -> bool:
        return self._table.shape[1:] == (256,) and theirs.shape[2:] == self._size

    def transform(self, aug_cfg: Sequence[str] = ()) -> Transform:
        augmentation = Augmentation.parse(aug_cfg)
        return _LibraryTransform(self._size, augmentation=augmentation, library=self._preprocessing)

    def collate(self, inputs: Sequence[Any]) -> Collated:
        return collate_pixels(inputs)

    def encode(self, packed: Collated, *, projected: bool = True) -> Tensor:
        dtype = next(self._network.parameters()).dtype
        return self._pool(self._network, self._look_up(packed["pixels"]).to(dtype))

    def _look_up(self, pixels: Tensor) -> Tensor:
        self._table = self._table.to(pixels.device)
        channels = pixels.unbind(3)[:: -1 if self._preprocessing.is_bgr else 1]
        return torch.stack([x[y.int()] for x, y in zip(self._table, channels, strict=False)], 1)


def trial_images() -> list[Image.Image]:
    random = np.random.default_rng(0)
    return [Image.fromarray(random.integers(0, 256, x, np.uint8)) for x in _TRIAL_SHAPES]
