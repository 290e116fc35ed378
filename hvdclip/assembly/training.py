"""Assembles one worker's trainer, and runs it to the end of the job."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from hvdclip.assembly import builtin_model, custom_model
from hvdclip.assembly.earlier_stages import EarlierStages
from hvdclip.assembly.objects import CustomObjects
from hvdclip.assembly.optimizers import build_optimizer
from hvdclip.assembly.setup import RunSetup
from hvdclip.assembly.workload import Workload
from hvdclip.distributed.discovery import current_group
from hvdclip.elastic.job import join, run_call
from hvdclip.errors import UserError
from hvdclip.models.compute import Compute
from hvdclip.training.adamw import accept_state_of
from hvdclip.training.bad_samples import BadSampleLimit
from hvdclip.training.callbacks.base import Callback
from hvdclip.training.callbacks.custom import CustomCallback
from hvdclip.training.callbacks.display import Introduction, ProgressDisplay, describe_time
from hvdclip.training.callbacks.profiler import Profiler
from hvdclip.training.callbacks.requests import RequestListener
from hvdclip.training.checkpointer import Checkpointer
from hvdclip.training.job import TrainingJob
from hvdclip.training.objectives.trace import first_reached, trace_objective
from hvdclip.training.optimizer import describe_optimizer, peak_lr
from hvdclip.training.plan import Planner, TrainingPlan
from hvdclip.training.resume.identity import Identity, identify
from hvdclip.training.resume.opening import check_before_joining, open_run
from hvdclip.training.run_directory import RunDirectory
from hvdclip.training.slow_workers import SharePolicy
from hvdclip.training.state import TrainState
from hvdclip.training.step import TrainStep
from hvdclip.training.trainer import Trainer
from hvdclip.training.validator import Validator, check_best_metric

log = logging.getLogger(__name__)


def train(
    given: Mapping[str, Any],
    objects: CustomObjects,
    callbacks: Sequence[Callback],
    command: str | None,
) -> tuple[Path, int]:
    """Returns the run's folder, and the step that it has reached. Every worker must call it.

    All that is slow, or that can be refused, comes before this worker joins the job. `command`
    is the digest of one that amends.
    """
    setup = RunSetup.find(given, command)
    compute = Compute.claim(setup.config.compute)
    objects = objects.with_plugins(setup.config)
    callbacks = [*callbacks, *map(CustomCallback, objects.callbacks)]
    kind = builtin_model if objects.model is None else custom_model
    with contextlib.ExitStack() as cleanup:
        workload = kind.build_workload(setup, objects, compute, cleanup)
        check_best_metric(setup.config.checkpoints.best_metric, workload.evaluators)
        setup, optimizer = build_optimizer(setup, workload, objects.optimizer)
        identity = identify(setup.config, workload.data.dataset, setup.defaults) | workload.identity
        identity |= {"command": command} if command else {}
        if objects.optimizer is not None:
            identity["optimizer"] = describe_optimizer(optimizer)
            identity["set_by_optimizer"] = [x for x in ("lr", "wd") if x not in setup.given]
        planner = _planner(setup, workload, peak_lr(optimizer))
        check_before_joining(setup.path, setup.config, planner, identity, setup.origin)

        step = _join_with_step(setup, workload, compute, optimizer)
        cleanup.callback(step.close)
        trainer = _trainer(setup, workload, step, planner, identity, callbacks)
        earlier = EarlierStages(setup, workload, identity)
        job = TrainingJob(trainer, planner, identity, workload.check_replicas, earlier)
        reached = _run(job, trainer, setup)
        if objects.model is not None and trainer.state.cursor.step != reached:
            job.load_weights(reached)
        return setup.path, reached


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


def _join_with_step(
    setup: RunSetup, workload: Workload, compute: Compute, optimizer: torch.optim.Optimizer
) -> TrainStep:
    objective, data = workload.objective, workload.data
    trial = functools.partial(trace_objective, objective, compute, data.loader, len(data.dataset))
    trace = trial()
    accept_state_of(
        optimizer, lambda: first_reached(workload.model.network, workload.given_weights, trial)
    )
    join()
    return TrainStep(
        objective, trace, compute, optimizer, setup.config.gradients, overlap=workload.overlap
    )


def _trainer(
    setup: RunSetup,
    workload: Workload,
    step: TrainStep,
    planner: Planner,
    identity: Identity,
    callbacks: Sequence[Callback],
) -> Trainer:
    config, model = setup.config, workload.model
    state = TrainState(
        model.network,
        step.optimizer,
        step.scaler,
        workload.initial_weights,
        **workload.other_modules,
    )
    directory = RunDirectory(
        setup.path,
        state,
        functools.partial(open_run, setup.path, config, planner, identity),
        exists=setup.origin is not None and setup.origin.path == setup.path,
        report_to=config.monitoring.report_to,
        keep_checkpoints=config.checkpoints.keep_checkpoints,
    )
    checkpointer = Checkpointer(
        config.checkpoints,
        state,
        directory,
        library=model.library,
        save_architecture=model.save_architecture,
    )
    return Trainer(
        state=state,
        data=workload.data,
        train_step=step,
        directory=directory,
        checkpointer=checkpointer,
        validator=Validator(workload.evaluators, state, checkpointer),
        bad_sample_limit=BadSampleLimit(
            config.reading.max_bad_fraction, len(workload.data.dataset)
        ),
        share_policy=SharePolicy.from_config(
            config.batch, config.gradients, step.objective, depends_on_cuts=workload.depends_on_cuts
        ),
        callbacks=[*_monitors(setup, workload, step.compute), *callbacks],
    )


def _monitors(setup: RunSetup, workload: Workload, compute: Compute) -> list[Callback]:
    monitoring = setup.config.monitoring
    subject = f"{setup.config.model.model} on {len(workload.data.dataset):,} samples"
    return [
        Introduction(subject, compute, setup.path, depends_on_cuts=workload.depends_on_cuts),
        RequestListener(setup.path),
        ProgressDisplay(monitoring.log_every_n_steps),
        *([Profiler(setup.path / "trace.json")] if monitoring.profile else []),
    ]


def _run(job: TrainingJob, trainer: Trainer, setup: RunSetup) -> int:
    state = trainer.state
    try:
        with job.closing():
            reached = run_call(state, lambda _: job.run(current_group(sums_gradients=True)))
    except torch.OutOfMemoryError:
        raise UserError(_out_of_memory_advice(trainer, setup.config.batch.batch_size)) from None
    if (identity := state.progress.identity) is not None:
        ending = "Finished" if reached == identity["steps"] else "Stopped at"
        spent = describe_time(state.progress.seconds)
        log.info(f"{ending} step {reached} of {identity['steps']}. {spent}. Run: {setup.path}")
    return reached


def _out_of_memory_advice(trainer: Trainer, batch_size: int) -> str:
    total = (trainer.state.progress.identity or {}).get("global_batch_size", batch_size)
    in_use = min(batch_size, -(-total // max(1, current_group().size)))
    return (
        f"{trainer.train_step.compute.device} ran out of memory. Try --batch-size "
        f"{max(1, in_use // 2)} --global-batch-size {total}, which gives the same gradients, or "
        "--grad-checkpointing."
    )
