"""How training prepares a sample for a tower."""

from __future__ import annotations

from hvdclip.config.data import TrainDataConfig
from hvdclip.data.batch import Transform
from hvdclip.data.modalities.image import with_fast_resize
from hvdclip.models.base import Tower


def training_transform(tower: Tower, config: TrainDataConfig) -> Transform:
    transform = tower.transform(config.aug_cfg)
    return with_fast_resize(transform) if config.image_resize == "torch" else transform
