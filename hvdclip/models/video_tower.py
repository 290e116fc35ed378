"""Any image tower as a video tower: frames go through it one by one, and are averaged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdclip.data.batch import Transform
from hvdclip.data.modalities.image import ImageTransform
from hvdclip.data.modalities.video import VideoTransform
from hvdclip.models.base import Collated, Tower


class VideoTower(Tower):
    modality = "video"

    def __init__(self, images: Tower, frames: int, views: int) -> None:
        self._images, self._frames, self._views = images, frames, views

    def transform(self, aug_cfg: Sequence[str] = ()) -> Transform:
        frame = self._images.transform(aug_cfg)
        assert isinstance(frame, ImageTransform)
        return VideoTransform(frame, self._frames, self._views)

    def collate(self, inputs: Sequence[Any]) -> Collated:
        frames = [frame for views in inputs for view in views for frame in view]
        # An empty tensor carries the shape, which a device then need not be asked for.
        shape = torch.empty(len(inputs), *inputs[0].shape[:2], 0)
        return self._images.collate(frames) | {"clips": shape}

    def encode(self, packed: Collated, *, projected: bool = True) -> Tensor:
        tower, frames = self._images, _frames_of(packed)
        vectors = tower.embed(frames) if projected else tower.encode(frames, projected=False)
        return _by_view(vectors, packed).mean((1, 2))

    def embed_views(self, packed: Collated) -> Tensor:
        """[rows, views, width] unit vectors."""
        vectors = self._images.embed(_frames_of(packed))
        return F.normalize(_by_view(vectors, packed).mean(2), dim=-1)

    def embed_with_tokens(self, packed: Collated) -> tuple[Tensor, Tensor]:
        """A decoder attends to the tokens of all frames at once."""
        vectors, tokens = self._images.embed_with_tokens(_frames_of(packed))
        pooled = F.normalize(_by_view(vectors, packed).mean((1, 2)), dim=-1)
        return pooled, _by_view(tokens, packed).flatten(1, 3)


def _frames_of(packed: Collated) -> Collated:
    return {name: x for name, x in packed.items() if name != "clips"}


def _by_view(of_frames: Tensor, packed: Collated) -> Tensor:
    return of_frames.unflatten(0, packed["clips"].shape[:3])
