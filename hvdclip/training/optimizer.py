"""Parameter groups, and a user's own optimiser for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hvdclip.errors import UserError

OptimizerFactory = Callable[[list[dict[str, Any]]], Optimizer]

LR_FACTOR = "hvdclip_lr_factor"
_EXAMPLE = "as in optimizer=lambda groups: torch.optim.SGD(groups, lr=0.1)"


def trained_parameters(network: nn.Module) -> dict[str, nn.Parameter]:
    return {name: x for name, x in network.named_parameters() if x.requires_grad}


def split_by_decay(parameters: Mapping[str, nn.Parameter]) -> list[list[nn.Parameter]]:
    """Those without weight decay, and those with it."""
    return [
        [x for name, x in parameters.items() if _takes_decay(name, x) == decays]
        for decays in (False, True)
    ]


def _takes_decay(name: str, parameter: nn.Parameter) -> bool:
    """Gains, biases and temperatures do not, even where they are shaped to broadcast."""
    return sum(side > 1 for side in parameter.shape) > 1 and not name.endswith("bias")


def peak_lr(optimizer: Optimizer) -> float:
    """Of an optimiser that has not been stepped or loaded yet."""
    return max(float(group["lr"]) for group in optimizer.param_groups)


def lr_factors(optimizer: Optimizer) -> list[float]:
    """Each group follows the schedule at its own multiple of the peak."""
    peak, groups = peak_lr(optimizer), optimizer.param_groups
    return [(float(x["lr"]) / peak if peak else 1.0) * x.get(LR_FACTOR, 1) for x in groups]


def build_custom_optimizer(
    factory: OptimizerFactory,
    parameters: Mapping[str, nn.Parameter],
    *,
    lr: float | None,
    weight_decay: float | None,
    hidden: list[nn.Parameter],
) -> Optimizer:
    """`lr` and `weight_decay` are None where the factory's own hold. A factory that makes its own
    groups cannot know the `hidden` parameters, so they are added."""
    if not callable(factory):
        raise UserError(f"the optimiser must be a function of the parameter groups, {_EXAMPLE}.")
    free, decayed = split_by_decay(parameters)
    decay = {} if weight_decay is None else {"weight_decay": weight_decay}
    groups: list[dict[str, Any]] = [
        {"params": free, "weight_decay": 0},
        {"params": decayed} | decay,
    ]
    shared = {} if lr is None else {"lr": lr}
    optimizer = factory([group | shared for group in groups if group["params"]])
    if not isinstance(optimizer, Optimizer):
        raise UserError(
            f"the optimiser's function returned a {type(optimizer).__name__}. Return a "
            f"torch.optim.Optimizer, {_EXAMPLE}."
        )
    if missing := [x for x in hidden if x not in _held_by(optimizer)]:
        optimizer.add_param_group({"params": missing, "weight_decay": 0} | shared)
    _check(optimizer, parameters)
    if lr is not None and peak_lr(optimizer) != lr:
        raise UserError(
            f"--lr is {lr:g}, but the optimiser's function sets {peak_lr(optimizer):g} in groups "
            "of its own. Leave out one of the two."
        )
    return optimizer


def describe_optimizer(optimizer: Optimizer) -> str:
    """Its kind and settings, which must not change when a run is continued."""

    def is_plain(value: Any) -> bool:
        return all(map(is_plain, value)) if isinstance(value, tuple) else type(value) in plain

    plain = (bool, int, float, str)
    # What is off is left out, since a new torch adds options that are off.
    groups = [
        ", ".join(f"{name}={x}" for name, x in sorted(group.items()) if x and is_plain(x))
        for group in optimizer.param_groups
    ]
    return f"{type(optimizer).__name__}({'; '.join(groups)})"


def _held_by(optimizer: Optimizer) -> set[nn.Parameter]:
    return {x for group in optimizer.param_groups for x in group["params"]}


def _check(optimizer: Optimizer, parameters: Mapping[str, nn.Parameter]) -> None:
    name, held = type(optimizer).__name__, _held_by(optimizer)
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UserError("LBFGS needs a closure, which the trainer has not. Use another optimiser.")
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise UserError(f"{name} has no learning rate for the schedule to set. Give it an lr.")
    if left_out := [key for key, x in parameters.items() if x not in held]:
        raise UserError(
            f"{name} lacks {len(left_out)} parameter(s), first {left_out[0]}. Build it on the "
            "groups that the function is given, or freeze those with requires_grad_(False)."
        )
    if {x for x in held if x.requires_grad} - set(parameters.values()):
        raise UserError(
            f"{name} holds a parameter that is not the model's, which would be neither summed "
            "over the workers nor saved. Make it an attribute of the module."
        )
