"""AdamW with the CLIP paper's presets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from hvdclip.config.training import OptimizerConfig
from hvdclip.errors import UserError
from hvdclip.training.optimizer import LR_FACTOR, split_by_decay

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
    parameters: Mapping[str, nn.Parameter],
    config: OptimizerConfig,
    lr_factors: Mapping[Tensor, float] = MappingProxyType({}),
) -> torch.optim.AdamW:
    """`config` has been through `with_presets`. A parameter without a factor has 1."""
    assert config.lr is not None and config.beta2 is not None and config.eps is not None
    by_factor: dict[float, dict[str, nn.Parameter]] = {1: {}}
    for name, parameter in parameters.items():
        by_factor.setdefault(lr_factors.get(parameter, 1), {})[name] = parameter
    groups: list[dict[str, Any]] = []
    for factor, members in sorted(by_factor.items()):
        free, decayed = split_by_decay(members)
        own: dict[str, Any] = {} if factor == 1 else {LR_FACTOR: factor}
        groups += [{"params": free, "weight_decay": 0} | own, {"params": decayed} | own]
    betas = (config.beta1, config.beta2)
    return torch.optim.AdamW(groups, config.lr, betas, config.eps, config.wd, fused=True)


def accept_state_of(
    optimizer: torch.optim.Optimizer, subset: Callable[[], Mapping[str, nn.Parameter]]
) -> None:
    """Let it also load the state of an optimiser that had only a `subset` of its parameters.

    The first release saved such states: it trained only what its trial pass reached.
    """
    own = [x for group in optimizer.param_groups for x in group["params"]]
    numbers = {x: number for number, x in enumerate(own)}

    def renumber(_: Any, state: dict[str, Any]) -> dict[str, Any]:
        sizes = [len(group["params"]) for group in state["param_groups"]]
        if sum(sizes) >= len(own):
            return state
        old = split_by_decay(subset())
        if sizes != list(map(len, old)):
            raise UserError(
                "the checkpoint does not say which parameters it has trained. Put the model that "
                "the run began with back at --model, and give the same command again."
            )
        places = [numbers[x] for group in old for x in group]
        groups = zip(state["param_groups"], optimizer.param_groups, strict=True)
        return {
            "state": {places[number]: x for number, x in state["state"].items()},
            "param_groups": [
                saved | {"params": [numbers[x] for x in live["params"]]} for saved, live in groups
            ],
        }

    optimizer.register_load_state_dict_pre_hook(renumber)
