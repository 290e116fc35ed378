"""What all objectives share that give features to one of the losses."""

from __future__ import annotations

import functools
from abc import ABC
from collections.abc import Mapping

import torch
from torch import Tensor

from hvdclip.config.loss import LossConfig
from hvdclip.distributed.group import Group
from hvdclip.errors import UserError
from hvdclip.losses.dense import DenseLoss
from hvdclip.losses.matryoshka import mean_over_widths
from hvdclip.losses.registry import configured_loss
from hvdclip.models.base import TrainableModel
from hvdclip.training.objectives.base import Objective


class FeatureLossObjective(Objective, ABC):
    def __init__(self, model: TrainableModel, config: LossConfig) -> None:
        self.network, self._trained, self._config = model.network, model, config
        self.loss_name = config.name(model.default_loss)
        self.loss = configured_loss(config, model.default_loss).to(next(self.network.parameters()))
        self.takes = self.loss.takes
        self.depends_on_shares = not getattr(self.loss, "aggregate", True)
        for own, _ in self.loss.named_parameters():
            raise UserError(
                f"the loss {self.loss_name} has a parameter of its own, "
                f"{own.removeprefix('dense.')}, which checkpoints would not hold. Take logit_scale "
                "or logit_bias as an argument instead, or keep it in a module of your own."
            )

    def arguments(self) -> dict[str, Tensor]:
        return {k: x for k, x in self._trained.loss_arguments().items() if k in self.takes}

    def global_term(self, inputs: dict[str, Tensor], group: Group) -> Tensor:
        at_one_width = functools.partial(self._loss_of, group=group)
        return mean_over_widths(at_one_width, inputs, self._config.matryoshka_dims)

    def _loss_of(self, inputs: dict[str, Tensor], group: Group) -> Tensor:
        self.loss.group = group
        value = self.loss(*self.takes.pick(inputs), **self.takes.pick_keywords(inputs))
        terms = list(value.values()) if isinstance(value, Mapping) else [value]
        if not terms or not all(isinstance(x, Tensor) and x.numel() == 1 for x in terms):
            raise UserError(
                f"the loss {self.loss_name} must return one number as a tensor, or a dict of them "
                "to add up. Take the mean over the batch."
            )
        total = torch.stack([x.reshape(()) for x in terms]).sum()
        if isinstance(self.loss, DenseLoss) and group.size > 1:
            self._require_agreement(group, total)
        return total * self._config.coca_contrastive_loss_weight

    def _require_agreement(self, group: Group, loss: Tensor) -> None:
        """Every worker computes a user's loss on the same gathered batch."""
        tolerance = 1e-8 if loss.dtype == torch.float64 else 1e-2  # Unlike GPUs round differently.
        values = torch.stack(group.gather_values(loss.detach().double().cpu(), "loss.values"))
        if not torch.allclose(values, values[0], tolerance, tolerance, equal_nan=True):
            raise UserError(
                f"the loss {self.loss_name} is {values.min():.9g} on one worker and "
                f"{values.max():.9g} on another, for the same batch. Keep no state in it, and let "
                "no callback change what it reads."
            )

    def after_update(self) -> None:
        self._trained.clamp_temperatures()
