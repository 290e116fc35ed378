"""A learning rate for each tower, and layer-wise decay within it."""

from __future__ import annotations

from torch import Tensor

from hvdclip.config.fine_tuning import LayerRateConfig
from hvdclip.errors import UserError
from hvdclip.models.base import TwoTowerModel


def layer_lr_factors(model: TwoTowerModel, config: LayerRateConfig) -> dict[Tensor, float]:
    """Multiples of the run's learning rate. A temperature is in no tower, and has none."""
    if config == LayerRateConfig():
        return {}
    image, text = model.tower_layers()
    if not image and (config.image_lr_factor, config.image_layer_decay) != (1, 1):
        raise UserError(
            "a text encoder has no image tower. Use --text-lr-factor and --text-layer-decay."
        )
    factors: dict[Tensor, float] = {}
    for tower, layers, factor, decay in [
        ("image", image, config.image_lr_factor, config.image_layer_decay),
        ("text", text, config.text_lr_factor, config.text_layer_decay),
    ]:
        if (factor, decay) != (1, 1) and not any(x.requires_grad for one in layers for x in one):
            flag = f"--{tower}-{'layer-decay' if factor == 1 else 'lr-factor'}"
            raise UserError(f"{flag} does nothing with --lock-{tower}. Leave one of them out.")
        for depth, layer in enumerate(reversed(layers)):
            factors |= dict.fromkeys(layer, factor * decay**depth)
    return factors
