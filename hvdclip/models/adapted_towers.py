"""Towers that read one modality with the weights of a tower for another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdclip.config.data import ReadConfig
from hvdclip.data.batch import Transform
from hvdclip.data.modalities.base import Modality
from hvdclip.models.base import Collated, Tower


class AdaptedTower(Tower):
    """The modality's own transform gives what `tower` reads."""

    def __init__(self, tower: Tower, modality: Modality, config: ReadConfig) -> None:
        self._tower, self._modality, self._config = tower, modality, config
        self.modality, self.has_views = modality.name, tower.has_views
        self.pooling = tower.pooling

    def transform(self, aug_cfg: Sequence[str] = ()) -> Transform:
        return self._modality.adapt(self._tower.transform(aug_cfg), self._config)

    def collate(self, inputs: Sequence[Any]) -> Collated:
        return self._tower.collate(inputs)

    def encode(self, packed: Collated, *, projected: bool = True) -> Tensor:
        return self._tower.encode(packed, projected=projected)

    def embed_views(self, packed: Collated) -> Tensor:
        return self._tower.embed_views(packed)

    def embed_with_tokens(self, packed: Collated) -> tuple[Tensor, Tensor]:
        return self._tower.embed_with_tokens(packed)


class FrameTower(AdaptedTower):
    """Takes [views, frames, ...] a sample. Frames go through `tower` singly, and are averaged."""

    def __init__(self, tower: Tower, modality: Modality, config: ReadConfig) -> None:
        super().__init__(tower, modality, config)
        self.has_views = True

    def collate(self, inputs: Sequence[Any]) -> Collated:
        frames = [frame for views in inputs for view in views for frame in view]
        # An empty tensor carries the shape, which a device then need not be asked for.
        shape = torch.empty(len(inputs), *inputs[0].shape[:2], 0)
        return self._tower.collate(frames) | {"clips": shape}

    def encode(self, packed: Collated, *, projected: bool = True) -> Tensor:
        tower, frames = self._tower, _frames_of(packed)
        vectors = tower.embed(frames) if projected else tower.encode(frames, projected=False)
        return _by_view(vectors, packed).mean((1, 2))

    def embed_views(self, packed: Collated) -> Tensor:
        vectors = self._tower.embed(_frames_of(packed))
        return F.normalize(_by_view(vectors, packed).mean(2), dim=-1)

    def embed_with_tokens(self, packed: Collated) -> tuple[Tensor, Tensor]:
        """A decoder attends to the tokens of all frames at once."""
        vectors, tokens = self._tower.embed_with_tokens(_frames_of(packed))
        pooled = F.normalize(_by_view(vectors, packed).mean((1, 2)), dim=-1)
        return pooled, _by_view(tokens, packed).flatten(1, 3)


def _frames_of(packed: Collated) -> Collated:
    return {name: x for name, x in packed.items() if name != "clips"}


def _by_view(of_frames: Tensor, packed: Collated) -> Tensor:
    return of_frames.unflatten(0, packed["clips"].shape[:3])
