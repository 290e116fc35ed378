"""What a worker builds from a run's settings before it joins a job, to train or to replay."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass, replace
from typing import Any

import torch

from hvdclip.assembly import bitwise, builtin_model, custom_model, starting_model
from hvdclip.assembly.objects import CustomObjects
from hvdclip.assembly.optimizers import build_optimizer
from hvdclip.assembly.setup import RunSetup
from hvdclip.assembly.starting_model import StartingModel
from hvdclip.assembly.workload import Workload
from hvdclip.models.base import TrainableModel
from hvdclip.models.compute import Compute, tf32_allowed
from hvdclip.models.lora import Adapters
from hvdclip.training.average import WeightAverage
from hvdclip.training.optimizer import describe_optimizer, peak_lr
from hvdclip.training.plan import Planner, TrainingPlan
from hvdclip.training.prefetcher import PrefetchBudget
from hvdclip.training.resume.identity import Identity, identify
from hvdclip.training.state import TrainState
from hvdclip.training.step import Step
from hvdclip.training.validator import with_average


@dataclass(frozen=True, kw_only=True)
class RunParts:
    setup: RunSetup
    """With all defaults settled."""
    compute: Compute
    objects: CustomObjects
    workload: Workload
    adapters: Adapters | None
    optimizer: torch.optim.Optimizer
    average: WeightAverage | None
    identity: Identity
    planner: Planner
    budget: PrefetchBudget

    def state_for(self, step: Step[Any]) -> TrainState:
        return TrainState(
            self.workload.model.network,
            self.optimizer,
            step.scaler,
            self.workload.initial_weights,
            self.adapters,
            self.average,
            **self.workload.other_modules,
            **step.state_parts,
        )


def build_parts(setup: RunSetup, objects: CustomObjects, cleanup: contextlib.ExitStack) -> RunParts:
    compute = Compute.claim(setup.config.compute)
    bitwise.prepare(setup)
    objects = objects.with_plugins(setup.config)
    if setup.config.compute.tf32 and compute.device.type == "cuda":
        cleanup.enter_context(tf32_allowed())
    start, workload = _workload(setup, objects, compute, cleanup)
    setup, optimizer = build_optimizer(start.setup, workload, start.lr_factors, objects.optimizer)
    decay = setup.config.average.ema_decay
    average = None if decay is None else WeightAverage(workload.model.network, decay)
    workload = replace(workload, evaluators=with_average(workload.evaluators, average))
    identity = identify(setup.config, workload.data.dataset, setup.defaults)
    identity |= workload.identity | start.identity() | bitwise.identify(setup.config, compute)
    if objects.optimizer is not None:
        identity["optimizer"] = describe_optimizer(optimizer)
        identity["set_by_optimizer"] = [x for x in ("lr", "wd") if x not in setup.given]
    return RunParts(
        setup=setup,
        compute=compute,
        objects=objects,
        workload=workload,
        adapters=start.adapters,
        optimizer=optimizer,
        average=average,
        identity=identity,
        planner=_planner(setup, workload, peak_lr(optimizer)),
        budget=PrefetchBudget.on(compute.device, setup.config.batch.prefetch_mb),
    )


def _workload(
    setup: RunSetup, objects: CustomObjects, compute: Compute, cleanup: contextlib.ExitStack
) -> tuple[StartingModel[TrainableModel], Workload]:
    if objects.model is None:
        ours = starting_model.from_flags(setup, compute)
        return ours, builtin_model.build_workload(ours.setup, ours.model, objects, compute, cleanup)
    custom_model.refuse_what_does_not_apply(setup, objects)
    own = starting_model.from_module(setup, objects.model, compute, cleanup)
    return own, custom_model.build_workload(own.setup, own.model, objects, compute, cleanup)


def _planner(setup: RunSetup, workload: Workload, peak: float) -> Planner:
    return functools.partial(
        TrainingPlan.from_config,
        dataset=workload.data.dataset,
        batch=setup.config.batch,
        schedule=setup.config.schedule,
        peak_lr=peak,
        epoch_samples=setup.config.data.train_num_samples,
        shuffle_block=setup.config.data.shuffle_block,
    )
