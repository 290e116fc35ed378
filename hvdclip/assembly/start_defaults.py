"""The defaults of a new run that follow from the model with which it starts."""

from __future__ import annotations

import logging
from typing import Any

from hvdclip.assembly.setup import RunSetup
from hvdclip.models.base import TwoTowerModel
from hvdclip.training.defaults import TEMPERATURE

log = logging.getLogger(__name__)

# Adapters start at zero and have few values, so they need longer steps than the weights would.
_LORA_LR_FACTOR = 20
_WEIGHT_DECAY = {"clip": 0.1, "infonce": 0.01}
# Text encoders are mostly trained at this. InfoNCE's own 0.01 weighs the hardest negative alone.
_TEMPERATURE = 0.05


def following_the_model(setup: RunSetup, model: TwoTowerModel) -> RunSetup:
    """A run that has begun has its defaults already."""
    if setup.origin is not None:
        return setup
    config, defaults = setup.config, dict[str, Any]()
    is_siglip = model.default_loss == "clip" and "logit_bias" in model.loss_parameters()
    is_chosen = config.loss.loss or config.loss.source_losses or config.loss.options()
    if is_siglip and not (is_chosen or "siglip" in setup.given):
        defaults["loss"] = "siglip"
    if model.fine_tuning_lr is not None:
        if config.optimizer.optimizer is None:
            factor = _LORA_LR_FACTOR if config.lora.lora_rank else 1
            defaults["lr"] = float(f"{model.fine_tuning_lr * factor:g}")
            defaults["wd"] = _WEIGHT_DECAY[model.default_loss]
        if "infonce" in config.loss.names(model.default_loss):
            defaults[TEMPERATURE] = _TEMPERATURE
    _announce(setup, defaults, is_pretrained=model.fine_tuning_lr is not None)
    return setup.with_defaults(defaults)


def _announce(setup: RunSetup, defaults: dict[str, Any], *, is_pretrained: bool) -> None:
    chosen = {*setup.given, *setup.config.loss.options()}
    flags = [
        f"--loss-options {name}={x}" if name == TEMPERATURE else f"--{name} {x}"
        for name, x in defaults.items()
        if name not in chosen
    ]
    if flags:
        reason = "The model is pretrained" if is_pretrained else "The model is a SigLIP"
        log.info("%s, so the defaults are %s.", reason, ", ".join(flags))
