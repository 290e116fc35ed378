"""A user's own `nn.Module`, whose `forward` gives the features of both sides."""

from __future__ import annotations

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hvdclip.config.model import TowerConfig
from hvdclip.errors import UserError
from hvdclip.models.base import TrainableModel
from hvdclip.models.compiling import compile_tower

LIBRARY = "torch"
LOSS_PARAMETERS = ("logit_scale", "logit_scale_t", "logit_bias")

_LARGEST_LOG_SCALE = math.log(1000)


class CustomModel(TrainableModel):
    library = LIBRARY

    def __init__(
        self, module: nn.Module, needed: Collection[str], *, is_trained: bool = True
    ) -> None:
        """Those loss parameters that are `needed` and that the module lacks go into `own`."""
        self.network, self.name = module, type(module).__name__
        self.forward: Any = module
        if is_trained:
            self._check_module()
        # The CLIP paper's temperature, or the SigLIP paper's with its bias.
        scale = math.log(10 if "logit_bias" in needed else 1 / 0.07)
        self.own = nn.ParameterDict()
        for name, start in zip(LOSS_PARAMETERS, (scale, scale, -10.0), strict=True):
            if getattr(module, name, None) is not None:
                self._check_loss_parameter(name)
            elif name in needed:
                self.own[name] = nn.Parameter(torch.tensor(start, dtype=torch.float64))

    def loss_parameters(self) -> dict[str, nn.Parameter]:
        found = {name: getattr(self.network, name, None) for name in LOSS_PARAMETERS}
        return {name: x for name, x in found.items() if x is not None} | dict(self.own)

    def clamp_temperatures(self) -> None:
        """A fixed one stays as its owner set it."""
        if any(x.requires_grad for x in self.loss_parameters().values()):
            super().clamp_temperatures()

    def configure_training(self, config: TowerConfig) -> None:
        if config.torchcompile:
            self.forward = compile_tower(self.network)

    def save_architecture(self, folder: Path) -> None:
        """Only the user's code can build it again, so this is for people."""
        (folder / "module.txt").write_text(f"{self.network}\n", encoding="utf-8")

    def _check_module(self) -> None:
        module, name = self.network, self.name
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise UserError(f"give the {name}'s .module, since hvdclip sums the gradients itself.")
        if lazy := [key for key, x in module.named_parameters() if nn.parameter.is_lazy(x)]:
            raise UserError(f"{name}.{lazy[0]} is lazy. Call the module once before training it.")
        if not any(x.requires_grad for x in module.parameters()):
            raise UserError(
                f"{name} has no parameter to train. Hold its layers as attributes or in an "
                "nn.ModuleList, and let some require a gradient."
            )
        for key, layer in module.named_modules():
            if getattr(layer, "sparse", False) is True or getattr(layer, "max_norm", None):
                raise UserError(
                    f"{name}.{key} has sparse gradients or changes its weights in forward. Leave "
                    "out sparse= and max_norm=."
                )
        if odd := [key for key, x in module.state_dict().items() if not isinstance(x, Tensor)]:
            raise UserError(
                f"{name}'s state_dict holds {odd[0]}, which is no tensor, and so cannot go into "
                "model.safetensors. Keep that state in a buffer."
            )

    def _check_loss_parameter(self, name: str) -> None:
        value = getattr(self.network, name)
        if not isinstance(value, Tensor) or value.numel() != 1 or value.grad_fn is not None:
            raise UserError(
                f"{self.name}.{name} must be one number in an nn.Parameter or a buffer. Make it "
                "one, or give it another name."
            )
        if name != "logit_bias" and value.item() > _LARGEST_LOG_SCALE:
            raise UserError(
                f"{self.name}.{name} is {value.item():.4g}, but holds the logarithm of the scale, "
                f"as in open_clip. Start it at math.log({value.item():.4g})."
            )
