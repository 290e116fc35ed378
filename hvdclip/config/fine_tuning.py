"""Settings that limit how far training moves a model from its starting weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hvdclip.config.fields import flag
from hvdclip.errors import UserError


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    lora_rank: int | None = flag(
        None,
        "Freeze the weights, and train LoRA adapters of this rank in their place.",
        unset="train the weights themselves",
        minimum=1,
        maximum=4096,
        trajectory=True,
    )
    lora_alpha: float | None = flag(
        None,
        "LoRA's alpha: each adapter's output is multiplied by this over the rank.",
        unset="the rank",
        minimum=1e-6,
        maximum=10**6,
        trajectory=True,
    )
    lora_train_fully: tuple[str, ...] = flag(
        (),
        "Modules or parameters, by their names in the model, that LoRA leaves to train in full.",
        trajectory=True,
    )

    def __post_init__(self) -> None:
        if self.lora_rank is None and (self.lora_alpha or self.lora_train_fully):
            given = "--lora-alpha" if self.lora_alpha else "--lora-train-fully"
            raise UserError(f"{given} does nothing without LoRA. Add --lora-rank, such as 16.")


def _factor(tower: str) -> Any:
    help = f"The learning rate of the {tower}, as a multiple of --lr."
    return flag(1.0, help, minimum=0, maximum=10**6, trajectory=True)


def _decay(tower: str, *aliases: str) -> Any:
    help = f"Each layer of the {tower} gets this multiple of the next layer's learning rate."
    return flag(1.0, help, minimum=0, maximum=1, aliases=aliases, trajectory=True)


@dataclass(frozen=True, kw_only=True)
class LayerRateConfig:
    image_lr_factor: float = _factor("image or audio tower")
    text_lr_factor: float = _factor("text tower")
    image_layer_decay: float = _decay(
        "image or audio tower", "--visual-layer-decay", "--audio-layer-decay"
    )
    text_layer_decay: float = _decay("text tower")


@dataclass(frozen=True, kw_only=True)
class AverageConfig:
    ema_decay: float | None = flag(
        None,
        "Also keep an exponential moving average of the weights, with this decay for each step.",
        unset="no average",
        minimum=0,
        maximum=0.999999,
        trajectory=True,
    )
