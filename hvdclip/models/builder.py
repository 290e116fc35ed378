"""Builds the model that `--model` names."""

from __future__ import annotations

from pathlib import Path

import torch

from hvdclip.config.loss import LossConfig
from hvdclip.config.model import ModelConfig
from hvdclip.errors import UserError
from hvdclip.models.two_tower import TwoTowerModel
from hvdclip.runs import checkpoints

_PRESETS = Path(__file__).with_name("presets")


def build_model(
    config: ModelConfig, loss: LossConfig | None = None, *, seed: int = 0
) -> TwoTowerModel:
    """On the CPU, in float32. Fresh weights come from `seed`, and `loss` adds what it learns."""
    from hvdclip.models.open_clip_model import build_open_clip

    name, loss = config.model, loss or LossConfig()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if name == "tiny":
            return build_open_clip(f"local-dir:{_PRESETS / name}", config.pretrained, loss)
        if not Path(name).is_dir():
            return build_open_clip(name, config.pretrained, loss)
        if (Path(name) / "open_clip_config.json").exists():
            return build_open_clip(f"local-dir:{name}", config.pretrained, loss)
        if config.pretrained:
            raise UserError(f"--model {name} has its own weights. Leave out --pretrained.")
        path, _ = checkpoints.find(Path(name), weights_only=True)
        architecture = f"local-dir:{path / checkpoints.ARCHITECTURE}"
        return build_open_clip(architecture, str(path / checkpoints.WEIGHTS), loss)
