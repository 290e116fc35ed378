"""Builds a trained model with its averaged weights, or mixed with its start (WiSE-FT)."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdclip.config.model import FORCED_SIZES, ModelConfig
from hvdclip.config.weights import WeightChoice
from hvdclip.errors import UserError
from hvdclip.models.base import TwoTowerModel
from hvdclip.models.registry import build_model, checkpoint_of
from hvdclip.runs import checkpoints, layout

# What a loss may add to a model. Where the start lacks it, it keeps its trained value.
_OF_THE_LOSS = ("logit_scale", "logit_bias", "audio_transform.", "text_transform.")


def build_chosen(config: ModelConfig, choice: WeightChoice) -> TwoTowerModel:
    if choice.interpolate is None:
        return build_model(config, average=choice.ema)
    checkpoint = checkpoint_of(config.model)
    start, seed = _start_of(config, choice, checkpoint)
    model = build_model(replace(config, model=str(checkpoint or config.model)), average=choice.ema)
    before, after = build_model(start, seed=seed).network.state_dict(), model.network.state_dict()
    if misfit := _first_misfit(before, after):
        raise UserError(
            f"{config.model} cannot have started from {start.model}, since they differ in "
            f"{misfit}. Give the model that it was trained from as --interpolate-from."
        )
    model.network.load_state_dict(_mixed(before, after, choice.interpolate))
    return model


def _start_of(
    config: ModelConfig, choice: WeightChoice, checkpoint: Path | None
) -> tuple[ModelConfig, int]:
    """With the run's sizes and seed, which made any part that the starting model lacked."""
    name, pretrained = choice.interpolate_from, choice.interpolate_pretrained
    if name is None:
        if checkpoint is None or not (path := layout.start_path(checkpoint.parents[1])).is_dir():
            raise UserError(
                f"{config.model} has no checkpoint of its starting weights. Give the model that "
                "it was trained from as --interpolate-from."
            )
        return replace(config, model=str(path)), 0
    if has_no_weights(name, pretrained):
        raise UserError(
            f"--interpolate-from {name} has no weights of its own. Add --interpolate-pretrained."
        )
    trained = _settings_of(checkpoint) if checkpoint else {}
    sizes: dict[str, Any] = {x: getattr(config, x) or trained.get(x) for x in FORCED_SIZES}
    return replace(config, model=name, pretrained=pretrained, **sizes), trained.get("seed", 0)


def _settings_of(checkpoint: Path) -> dict[str, Any]:
    return json.loads((checkpoint / checkpoints.MANIFEST).read_bytes())["run"]["settings"]


def has_no_weights(name: str, pretrained: str | None) -> bool:
    """Whether it names a bare architecture."""
    return not (pretrained or ":" in name or Path(name).exists())


def _first_misfit(start: Mapping[str, Tensor], trained: Mapping[str, Tensor]) -> str | None:
    for name in sorted(start.keys() | trained.keys()):
        if name in start and name in trained:
            if start[name].shape != trained[name].shape:
                return f"the shape of {name}"
        elif not name.startswith(_OF_THE_LOSS):
            return f"whether they have {name}"
    return None


def _mixed(
    start: Mapping[str, Tensor], trained: Mapping[str, Tensor], alpha: float
) -> dict[str, Tensor]:
    """(1 - alpha) * start + alpha * trained. Counters and indices stay the trained model's."""
    shared = {name for name, x in trained.items() if name in start and x.is_floating_point()}
    if ("logit_bias" in start) != ("logit_bias" in trained):
        shared.discard("logit_scale")  # The two were learned for different losses.
    return dict(trained) | {x: torch.lerp(start[x], trained[x], alpha) for x in shared}
