"""The model that a job begins with, ready to be trained."""

from __future__ import annotations

import contextlib
import logging

from torch import Tensor, nn

from hvdclip.assembly.setup import RunSetup
from hvdclip.config.training import TrainConfig
from hvdclip.losses.registry import configured_loss
from hvdclip.models.base import TwoTowerModel
from hvdclip.models.compute import Compute
from hvdclip.models.custom import CustomModel
from hvdclip.models.registry import build_model
from hvdclip.training.modes import enter_training, modes_restored
from hvdclip.training.resume.origin import Origin, find_origin

log = logging.getLogger(__name__)


def from_flags(setup: RunSetup, compute: Compute) -> TwoTowerModel:
    model = _build(setup.config, setup.origin)
    compute.place(model.network.train())
    return model


def from_module(
    setup: RunSetup, module: nn.Module, compute: Compute, cleanup: contextlib.ExitStack
) -> CustomModel:
    cleanup.enter_context(modes_restored(module))
    model = CustomModel(module, configured_loss(setup.config.loss).takes.required)
    model.configure_training(setup.config.towers)
    compute.place(module)
    # Horovod sends, and checkpoints restore, only contiguous tensors. The fused AdamW needs a
    # weight, its gradient and its moments laid out alike.
    for parameter in module.parameters():
        parameter.data = parameter.data.contiguous()
    if in_eval := enter_training(module):
        log.info("These parts are in eval mode, and stay so: %s.", ", ".join(in_eval[:8]))
    return model


def initial_weights(setup: RunSetup) -> dict[str, Tensor]:
    """Those that a job would begin with now."""
    origin = find_origin(setup.path, setup.config.run.resume)
    return _build(setup.config, origin).network.state_dict()


def given_weights(setup: RunSetup) -> dict[str, Tensor]:
    """Those of `--model`."""
    return _build(setup.config, None).network.state_dict()


def _build(config: TrainConfig, origin: Origin | None) -> TwoTowerModel:
    chosen = origin.model_config(config.model) if origin else config.model
    model = build_model(chosen, config.loss, seed=config.batch.seed)
    model.configure_training(config.towers)
    return model
