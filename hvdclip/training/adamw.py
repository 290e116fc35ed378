"""AdamW with the CLIP paper's presets."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from hvdclip.config.training import OptimizerConfig

_VIT_BASE_WIDTH = 896  # Base is 768 wide and its "plus" variant 896; large is 1024.


def with_presets(config: OptimizerConfig, vit_width: int | None) -> OptimizerConfig:
    """Fill in what the flags left open, by the architecture."""
    is_large = vit_width is not None and vit_width > _VIT_BASE_WIDTH
    beta2, eps = (0.999, 1e-8) if vit_width is None else (0.98, 1e-6)
    return replace(
        config,
        lr=(4e-4 if is_large else 5e-4) if config.lr is None else config.lr,
        beta2=beta2 if config.beta2 is None else config.beta2,
        eps=eps if config.eps is None else config.eps,
    )


def build_adamw(
    parameters: Mapping[str, nn.Parameter], config: OptimizerConfig
) -> torch.optim.AdamW:
    """`config` has been through `with_presets`."""
    assert config.lr is not None and config.beta2 is not None and config.eps is not None
    decayed = {name for name, x in parameters.items() if _takes_decay(name, x)}
    groups: list[dict[str, Any]] = [
        {"params": [x for name, x in parameters.items() if name not in decayed], "weight_decay": 0},
        {"params": [x for name, x in parameters.items() if name in decayed]},
    ]
    betas = (config.beta1, config.beta2)
    return torch.optim.AdamW(groups, config.lr, betas, config.eps, config.wd, fused=True)


def _takes_decay(name: str, parameter: nn.Parameter) -> bool:
    """Gains, biases and temperatures do not, even where they are shaped to broadcast."""
    return sum(side > 1 for side in parameter.shape) > 1 and not name.endswith("bias")
