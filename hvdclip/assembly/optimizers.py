"""Builds a run's optimiser, and settles the settings that depend on it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor
from torch.optim import Optimizer

from hvdclip.assembly.setup import RunSetup, refuse_flags
from hvdclip.assembly.workload import Workload
from hvdclip.config.training import OptimizerConfig
from hvdclip.training import adamw
from hvdclip.training.defaults import FIRST_PRESETS
from hvdclip.training.optimizer import (
    OptimizerFactory,
    build_custom_optimizer,
    peak_lr,
    trained_parameters,
)


def build_optimizer(
    setup: RunSetup,
    workload: Workload,
    lr_factors: Mapping[Tensor, float],
    factory: OptimizerFactory | None,
) -> tuple[RunSetup, Optimizer]:
    """The setup that it returns has the peak learning rate, and AdamW's presets."""
    config, parameters = setup.config.optimizer, trained_parameters(workload.objective.network)
    if factory is None:
        config = adamw.with_presets(config, workload.model.vit_width)
        presets = adamw.with_presets(OptimizerConfig(), workload.model.vit_width)
        unset = {x: getattr(presets, x) for x in FIRST_PRESETS if setup.defaults[x] is None}
        setup = replace(setup, defaults=setup.defaults | unset)
        optimizer: Optimizer = adamw.build_adamw(parameters, config, lr_factors)
    else:
        refuse_flags(config, but=["optimizer", "lr", "wd"], because="an optimiser of your own")
        refuse_flags(setup.config.layer_rates, because="an optimiser of your own")
        optimizer = build_custom_optimizer(
            factory,
            parameters,
            lr=config.lr if "lr" in setup.given else None,
            weight_decay=config.wd if "wd" in setup.given else None,
            hidden=[x for module in workload.other_modules.values() for x in module.parameters()],
        )
        decay = max(float(group.get("weight_decay", 0)) for group in optimizer.param_groups)
        config = replace(config, lr=peak_lr(optimizer), wd=decay)
    return replace(setup, config=replace(setup.config, optimizer=config)), optimizer
