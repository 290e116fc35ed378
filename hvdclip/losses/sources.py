"""The settings of each loss that `--source-losses` names."""

from __future__ import annotations

from dataclasses import replace

from hvdclip.config.key_values import key_values
from hvdclip.config.loss import LossConfig
from hvdclip.errors import UserError
from hvdclip.losses.registry import option_names


def source_configs(config: LossConfig) -> list[LossConfig]:
    """Each has the options that its loss names. Without that flag, it is `config` alone."""
    if config.source_losses is None:
        return [config]
    configs = [_for_one(config, name) for name in config.names("")]
    for option in config.options():
        if not any(option in x.options() for x in configs):
            raise UserError(
                f"none of --source-losses {config.source_losses} has the option {option}. "
                "Leave it out."
            )
    return configs


def _for_one(config: LossConfig, name: str) -> LossConfig:
    known, words = option_names(name), config.loss_options
    keys = (x.key for x in key_values("--loss-options", words, "margin=0.3"))
    return replace(
        config,
        loss=name,
        source_losses=None,
        loss_options=tuple(word for word, key in zip(words, keys, strict=True) if key in known),
        mlp_loss=config.mlp_loss and "mlp_loss" in known,
        kappa=config.kappa if "weight_loss_kappa" in known else 0.0,
    )
