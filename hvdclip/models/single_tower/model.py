"""A model that has only its first tower."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn

from hvdclip.config.model import TowerConfig
from hvdclip.errors import UserError
from hvdclip.models.base import Collated, Tower, TwoTowerModel
from hvdclip.models.loading import explaining, read_weights


class SingleTowerModel(TwoTowerModel):
    library = "single tower"

    def __init__(
        self, name: str, network: nn.Module, tower: Tower, architecture: Mapping[str, Any]
    ) -> None:
        """`architecture` holds all but the weights that the features depend on."""
        self.network, self.a, self.b = network, tower, _NoTextTower(name, tower.modality)
        self._architecture = architecture

    @property
    def has_text_tower(self) -> bool:
        return False

    def require_text_tower(self) -> None:
        self.b.collate([])

    def loss_parameters(self) -> dict[str, nn.Parameter]:
        return {}

    def configure_training(self, config: TowerConfig) -> None:
        self.require_text_tower()

    def save_architecture(self, folder: Path) -> None:
        content = {**self._architecture, "pooling": self.a.pooling}
        (folder / "config.json").write_text(json.dumps(content, sort_keys=True, default=str))


def load_backbone_weights(network: nn.Module, file: str, *, ignored: Sequence[str] = ()) -> None:
    """`ignored` names the modules that the file may hold besides, such as a classifier."""
    weights, own = read_weights(Path(file)), network.state_dict()
    prefixes = tuple(f"{name}." for name in ignored)
    with explaining(f"cannot load {file}"):
        network.load_state_dict(
            {k: x for k, x in weights.items() if k in own or not k.startswith(prefixes)}
        )


class _NoTextTower(Tower):
    def __init__(self, name: str, modality: str) -> None:
        self._name, self.modality = name, modality

    def _refuse(self) -> NoReturn:
        pair = ", or pair it with one as timm:NAME+hf:NAME" * self._name.startswith("timm:")
        raise UserError(
            f"{self._name} has no text tower, so it can only give features, as in `hvdclip probe` "
            f"and `embed`. Use a model with two towers{pair}."
        )

    def transform(self, aug_cfg: Sequence[str] = ()) -> NoReturn:
        self._refuse()

    def collate(self, inputs: Sequence[Any]) -> NoReturn:
        self._refuse()

    def encode(self, packed: Collated, *, projected: bool = True) -> Tensor:
        self._refuse()
