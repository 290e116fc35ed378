"""What a model can read besides its own modality."""

from __future__ import annotations

import copy

from hvdclip.config.data import ReadConfig
from hvdclip.data.modalities.registry import find_modality, modality_names
from hvdclip.models.adapted_towers import AdaptedTower, FrameTower
from hvdclip.models.base import Tower, TwoTowerModel


def other_modalities(model: TwoTowerModel, *, texts: bool) -> list[str]:
    """Those read as the first tower's, and with `texts` those that the second can read."""
    own = {model.a.modality, model.b.modality} if texts else {model.a.modality}
    return [x for x in modality_names() if x != model.a.modality and _is_read_as(x, own)]


def _is_read_as(name: str | None, own: set[str]) -> bool:
    return name is not None and (name in own or _is_read_as(find_modality(name).read_as, own))


def reader_of(model: TwoTowerModel, modality: str, config: ReadConfig) -> TwoTowerModel:
    """The same weights, with a first tower for `modality`. Only `model` can be saved."""
    if modality == model.a.modality:
        return model
    reader = copy.copy(model)
    reader.a = _tower_for(model, modality, config)
    return reader


def _tower_for(model: TwoTowerModel, name: str, config: ReadConfig) -> Tower:
    for tower in (model.a, model.b):
        if tower.modality == name:
            return tower
    modality = find_modality(name)
    assert modality.read_as is not None
    kind = FrameTower if modality.frame_modality else AdaptedTower
    return kind(_tower_for(model, modality.read_as, config), modality, config)
