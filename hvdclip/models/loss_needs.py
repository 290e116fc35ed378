"""What a loss asks a model to learn beside its towers."""

from __future__ import annotations

from dataclasses import dataclass

from hvdclip.config.loss import LossConfig
from hvdclip.losses.registry import configured_loss
from hvdclip.losses.sources import source_configs


@dataclass(frozen=True, kw_only=True)
class LossNeeds:
    scale: bool = False
    """A `logit_scale`, which a text encoder otherwise lacks."""
    bias: bool = False
    """A `logit_bias`, with SigLIP's starting values."""
    heads: bool = False
    """CLAP's MLP heads and its `logit_scale_t`."""

    @classmethod
    def from_config(cls, config: LossConfig) -> LossNeeds:
        """By what the loss takes, whatever its name. A model has what its default loss needs."""
        if config.loss is None and config.source_losses is None and not config.siglip:
            return cls(heads=bool(config.options().get("mlp_loss")))
        takes = [x for one in source_configs(config) for x in configured_loss(one).takes.required]
        return cls(
            scale="logit_scale" in takes,
            bias="logit_bias" in takes,
            heads="a_mlp" in takes or "b_mlp" in takes,
        )
