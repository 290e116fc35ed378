"""Any timm model, without its classifier."""

from __future__ import annotations

from typing import Any

import numpy as np
import timm
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import Compose

from hvdclip.config.model import ModelConfig
from hvdclip.errors import UserError
from hvdclip.models.loading import explaining
from hvdclip.models.loss_needs import LossNeeds
from hvdclip.models.single_tower.images import BackboneImageTower, Preprocessing
from hvdclip.models.single_tower.model import SingleTowerModel, load_backbone_weights
from hvdclip.models.timm_models import create_trunk, data_config, has_weights

_VALUE_STEPS = 2  # timm's transform ends with ToTensor and Normalize.


class _TimmPreprocessing(Preprocessing):
    def __init__(self, data: dict[str, Any]) -> None:
        steps = timm.data.create_transform(**data).transforms
        self._fit, self._normalise = Compose(steps[:-_VALUE_STEPS]), Compose(steps[-_VALUE_STEPS:])
        self.is_grey = data["input_size"][0] == 1

    def whole(self, image: Image.Image) -> Tensor:
        return self._normalise(self._fit(self._as_read(image)))

    def fit(self, image: Image.Image) -> np.ndarray:
        return np.array(self._fit(self._as_read(image)).convert("RGB"))

    def normalise(self, image: Image.Image) -> Tensor:
        return self._normalise(self._as_read(image))

    def _as_read(self, image: Image.Image) -> Image.Image:
        return image.convert("L") if self.is_grey else image


def build(name: str, config: ModelConfig, needs: LossNeeds) -> SingleTowerModel:
    if config.pooling is not None:
        raise UserError("a timm model pools as it was trained to. Leave out --pooling.")
    network, arguments = create_trunk(name, with_weights=not config.pretrained)
    own, data = network.pretrained_cfg, data_config(network, arguments)
    if config.pretrained:
        classifier = own.get("classifier") or ()
        ignored = [classifier] if isinstance(classifier, str) else classifier
        load_backbone_weights(network, config.pretrained, ignored=ignored)
    with explaining(f"cannot prepare images for timm's {name}"):
        tower = BackboneImageTower(network, _TimmPreprocessing(data), _pool, "pre_logits")
    architecture = {"timm": own["architecture"], "arguments": arguments, "data": data}
    model = SingleTowerModel(f"timm:{name}", network, tower, architecture)
    if not config.pretrained and not has_weights(name):
        tags = timm.list_pretrained(f"{name}.*")
        advice = f" For trained ones, add a tag, as in timm:{tags[0]}." if tags else ""
        model.notes = [f"timm:{name} has random weights.{advice}"]
    return model


def _pool(network: nn.Module, pixels: Tensor) -> Tensor:
    return network(pixels)
