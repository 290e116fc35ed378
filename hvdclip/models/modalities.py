"""What a model can read besides its own modality."""

from __future__ import annotations

import copy

from hvdclip.config.data import ReadConfig
from hvdclip.data.sample import Modality
from hvdclip.models.base import TwoTowerModel
from hvdclip.models.video_tower import VideoTower


def other_modalities(model: TwoTowerModel, *, texts: bool) -> list[Modality]:
    """An image tower reads videos, and with `texts` the second tower stands in for the first."""
    videos: list[Modality] = ["video"] if model.a.modality == "image" else []
    return [*videos, model.b.modality] if texts else videos


def reader_of(model: TwoTowerModel, modality: Modality, config: ReadConfig) -> TwoTowerModel:
    """The same weights, with a first tower for `modality`. Only `model` can be saved."""
    if modality == model.a.modality:
        return model
    assert modality in other_modalities(model, texts=True)
    reader = copy.copy(model)
    reader.a = VideoTower(model.a, config.frames, config.views) if modality == "video" else model.b
    return reader
