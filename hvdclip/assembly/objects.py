"""Users' own objects for a run, passed from Python or named as `package.module:function`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from hvdclip.config.named_values import by_name
from hvdclip.config.plugins import load_plugin, names_plugin
from hvdclip.config.training import TrainConfig
from hvdclip.data.randomness import seed_generators
from hvdclip.errors import UserError, describe_error


@dataclass(frozen=True)
class CustomObjects:
    """None where hvdclip builds the part itself, from a flag."""

    model: nn.Module | None = None
    train_data: Any = None
    val_data: Mapping[str, Any] = field(default_factory=dict)
    """By the name of their set."""
    collate_fn: Callable[[list[Any]], Any] | None = None
    optimizer: Any = None
    callbacks: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if self.model is not None and not isinstance(self.model, nn.Module):
            raise UserError(
                f"the model is a {type(self.model).__name__}, but must be an instance of "
                "torch.nn.Module, or a text that --model takes."
            )

    def with_plugins(self, config: TrainConfig) -> CustomObjects:
        """With those that the flags name. What their functions draw follows from the seed."""
        flags = {"model": config.model.model, "train_data": config.data.train_data}
        made = {
            name: call_plugin(name, spec, config.batch.seed)
            for name, spec in flags.items()
            if getattr(self, name) is None and names_plugin(spec)
        }
        made["val_data"] = dict(self.val_data) | {
            name: call_plugin("val_data", spec, config.batch.seed)
            for name, spec in by_name(config.validation.val_data).items()
            if name not in self.val_data and names_plugin(spec)
        }
        if self.optimizer is None and config.optimizer.optimizer:
            made["optimizer"] = load_plugin("optimiser", config.optimizer.optimizer)
        named = [load_plugin("callback", name) for name in config.monitoring.callbacks]
        return replace(self, **made, callbacks=[*self.callbacks, *named])


def precision_of(model: nn.Module | None) -> dict[str, str]:
    """The default that a module asks for: one in float64 is not rounded to float32."""
    dtypes = {x.dtype for x in model.parameters()} if model is not None else set()
    return {"precision": "fp64"} if dtypes == {torch.float64} else {}


def call_plugin(name: str, spec: str, seed: int) -> Any:
    """What the flag `name` stands for, where its value is `package.module:function`."""
    flag = f"--{name.replace('_', '-')}"
    function = load_plugin(flag, spec)
    if isinstance(function, nn.Module) or not callable(function):
        return function
    seed_generators(name, seed)
    try:
        made = function()
    except Exception as error:
        raise UserError(
            f"{flag} {spec} raised {describe_error(error)}. It is called without arguments."
        ) from error
    if made is None:
        raise UserError(f"{flag} {spec} returned None. Return what it builds.")
    return made
