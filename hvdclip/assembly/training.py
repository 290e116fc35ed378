"""Assembles one worker's trainer, and runs it to the end of the job."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hvdclip.assembly import builtin_model, custom_model, starting_model
from hvdclip.assembly.earlier_stages import EarlierStages
from hvdclip.assembly.objects import CustomObjects
from hvdclip.assembly.optimizers import build_optimizer
from hvdclip.assembly.setup import RunSetup
from hvdclip.assembly.starting_model import StartingModel
from hvdclip.assembly.workload import Workload
from hvdclip.config.training import BatchConfig
from hvdclip.distributed.discovery import current_group
from hvdclip.elastic.environment import speaks_for_the_job
from hvdclip.elastic.job import join, run_call
from hvdclip.errors import UserError
from hvdclip.evaluation.changes import report_changes
from hvdclip.models.base import TrainableModel
from hvdclip.models.compute import Compute, tf32_allowed
from hvdclip.models.memory import is_out_of_memory
from hvdclip.training.adamw import accept_state_of
from hvdclip.training.auto_batch_size import find_batch_size
from hvdclip.training.average import WeightAverage
from hvdclip.training.bad_samples import BadSampleLimit
from hvdclip.training.callbacks.base import Callback
from hvdclip.training.callbacks.custom import CustomCallback
from hvdclip.training.callbacks.display import Introduction, ProgressDisplay, describe_time
from hvdclip.training.callbacks.loading import LoadingAdvice
from hvdclip.training.callbacks.profiler import Profiler
from hvdclip.training.callbacks.requests import RequestListener
from hvdclip.training.checkpointer import Checkpointer
from hvdclip.training.job import TrainingJob
from hvdclip.training.micro_batch_size import MicroBatchSize, why_cuts_are_fixed
from hvdclip.training.objectives.trace import Trace, first_reached, trace_objective
from hvdclip.training.optimizer import describe_optimizer, peak_lr
from hvdclip.training.plan import Planner, TrainingPlan
from hvdclip.training.prefetcher import PrefetchBudget
from hvdclip.training.resume.identity import Identity, identify
from hvdclip.training.resume.opening import check_before_joining, open_run
from hvdclip.training.run_directory import RunDirectory
from hvdclip.training.slow_workers import SharePolicy
from hvdclip.training.state import TrainState
from hvdclip.training.step import TrainStep
from hvdclip.training.trainer import Trainer
from hvdclip.training.validator import Validator, check_best_metric, with_average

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
    with contextlib.ExitStack() as cleanup:
        if setup.config.compute.tf32 and compute.device.type == "cuda":
            cleanup.enter_context(tf32_allowed())
        start, workload = _workload(setup, objects, compute, cleanup)
        setup, optimizer = build_optimizer(
            start.setup, workload, start.lr_factors, objects.optimizer
        )
        decay = setup.config.average.ema_decay
        average = None if decay is None else WeightAverage(workload.model.network, decay)
        workload = replace(workload, evaluators=with_average(workload.evaluators, average))
        check_best_metric(setup.config.checkpoints.best_metric, workload.evaluators)
        identity = identify(setup.config, workload.data.dataset, setup.defaults)
        identity |= workload.identity | start.identity()
        identity |= {"command": command} if command else {}
        if objects.optimizer is not None:
            identity["optimizer"] = describe_optimizer(optimizer)
            identity["set_by_optimizer"] = [x for x in ("lr", "wd") if x not in setup.given]
        planner = _planner(setup, workload, peak_lr(optimizer))
        check_before_joining(setup.path, setup.config, planner, identity, setup.origin)

        trace = _trace(workload, compute, optimizer)
        budget = PrefetchBudget.on(compute.device, setup.config.batch.prefetch_mb)
        size = _micro_batch_size(setup.config.batch, workload, trace, compute, budget)
        join()
        step = TrainStep(
            workload.objective,
            trace,
            compute,
            optimizer,
            setup.config.gradients,
            overlap=workload.overlap,
            after_update=[average.update] if average else [],
        )
        cleanup.callback(step.close)
        state = TrainState(
            workload.model.network,
            optimizer,
            step.scaler,
            workload.initial_weights,
            start.adapters,
            average,
            **workload.other_modules,
        )
        trainer = _trainer(setup, workload, state, step, planner, identity, size, budget, callbacks)
        earlier = EarlierStages(setup, workload, identity)
        job = TrainingJob(trainer, planner, identity, workload.check_replicas, earlier)
        reached = _run(job, trainer, setup)
        if objects.model is not None and trainer.state.cursor.step != reached:
            job.load_weights(reached)
        return setup.path, reached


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


def _trace(workload: Workload, compute: Compute, optimizer: torch.optim.Optimizer) -> Trace:
    objective, data = workload.objective, workload.data
    trial = functools.partial(trace_objective, objective, compute, data.loader, data.dataset)
    trace = trial()
    accept_state_of(
        optimizer, lambda: first_reached(workload.model.network, workload.given_weights, trial)
    )
    return trace


def _micro_batch_size(
    batch: BatchConfig, workload: Workload, trace: Trace, compute: Compute, budget: PrefetchBudget
) -> MicroBatchSize:
    objective, cuts_matter = workload.objective, workload.depends_on_cuts
    why_fixed = why_cuts_are_fixed(objective.network, batch, depends_on_cuts=cuts_matter)
    if batch.batch_size != "auto":
        limit = batch.batch_size
    elif why_fixed:
        raise UserError(
            f"--batch-size auto would let the amount of memory change the result, because "
            f"{why_fixed}. Give a number."
        )
    else:
        assert batch.global_batch_size is not None
        total = batch.global_batch_size
        if cuts_matter:
            log.warning(
                "this model draws random numbers, as dropout does, and with --batch-size auto the "
                "draws depend on the free memory. For a run that can be repeated, give a number."
            )
        limit = find_batch_size(objective, trace, compute, workload.data, budget, total)
    return MicroBatchSize(limit, compute.device, why_fixed=why_fixed, depends_on_cuts=cuts_matter)


def _trainer(
    setup: RunSetup,
    workload: Workload,
    state: TrainState,
    step: TrainStep,
    planner: Planner,
    identity: Identity,
    size: MicroBatchSize,
    budget: PrefetchBudget,
    callbacks: Sequence[Callback],
) -> Trainer:
    config, model = setup.config, workload.model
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
        keeps_start=model.fine_tuning_lr is not None,
    )
    return Trainer(
        state=state,
        data=workload.data,
        train_step=step,
        directory=directory,
        checkpointer=checkpointer,
        validator=Validator(
            workload.evaluators, state, checkpointer, at_start=config.monitoring.eval_at_start
        ),
        bad_sample_limit=BadSampleLimit(
            config.reading.max_bad_fraction, len(workload.data.dataset)
        ),
        micro_batch_size=size,
        prefetch_budget=budget,
        share_policy=SharePolicy.from_config(
            config.batch, config.gradients, step.objective, depends_on_cuts=workload.depends_on_cuts
        ),
        callbacks=[*_monitors(setup, workload, step.compute, budget), *callbacks],
    )


def _monitors(
    setup: RunSetup, workload: Workload, compute: Compute, budget: PrefetchBudget
) -> list[Callback]:
    monitoring = setup.config.monitoring
    subject = f"{setup.config.model.model} on {len(workload.data.dataset):,} samples"
    return [
        Introduction(subject, compute, setup.path, depends_on_cuts=workload.depends_on_cuts),
        RequestListener(setup.path),
        LoadingAdvice(workload.data.loader.workers, budget),
        *workload.callbacks,
        ProgressDisplay(monitoring.log_every_n_steps),
        *([Profiler(setup.path / "trace.json")] if monitoring.profile else []),
    ]


def _run(job: TrainingJob, trainer: Trainer, setup: RunSetup) -> int:
    state = trainer.state
    try:
        with job.closing():
            reached = run_call(state, lambda _: job.run(current_group(sums_gradients=True)))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"{trainer.train_step.compute.device} ran out of memory in the loss, the optimiser or "
            "an evaluation. Try a smaller --batch-size or --eval-batch-size."
        ) from None
    if (identity := state.progress.identity) is not None:
        ending = "Finished" if reached == identity["steps"] else "Stopped at"
        spent = describe_time(state.progress.seconds)
        log.info(f"{ending} step {reached} of {identity['steps']}. {spent}. Run: {setup.path}")
        if speaks_for_the_job():
            with contextlib.suppress(OSError):  # The run is saved, whatever its storage does now.
                report_changes(setup.path, reached, setup.config.checkpoints.best_metric)
    return reached
