"""Assembles one worker's trainer, and runs it to the end of the job."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hvdclip.assembly.earlier_stages import EarlierStages
from hvdclip.assembly.objects import CustomObjects
from hvdclip.assembly.parts import RunParts, build_parts
from hvdclip.assembly.setup import RunSetup
from hvdclip.assembly.steps import prepare_step
from hvdclip.assembly.workload import Workload
from hvdclip.distributed.discovery import current_group
from hvdclip.elastic.environment import speaks_for_the_job
from hvdclip.elastic.job import join, run_call
from hvdclip.errors import UserError
from hvdclip.evaluation.changes import report_changes
from hvdclip.models.compute import Compute
from hvdclip.models.memory import is_out_of_memory
from hvdclip.training.bad_samples import BadSampleLimit
from hvdclip.training.callbacks.base import Callback
from hvdclip.training.callbacks.custom import CustomCallback
from hvdclip.training.callbacks.display import Introduction, ProgressDisplay, describe_time
from hvdclip.training.callbacks.loading import LoadingAdvice
from hvdclip.training.callbacks.profiler import Profiler
from hvdclip.training.callbacks.requests import RequestListener
from hvdclip.training.checkpointer import Checkpointer
from hvdclip.training.job import TrainingJob
from hvdclip.training.micro_batch_size import MicroBatchSize
from hvdclip.training.prefetcher import PrefetchBudget
from hvdclip.training.resume.identity import Identity
from hvdclip.training.resume.opening import check_before_joining, open_run
from hvdclip.training.run_directory import RunDirectory
from hvdclip.training.slow_workers import SharePolicy
from hvdclip.training.step import Step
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
    with contextlib.ExitStack() as cleanup:
        parts = build_parts(setup, objects, cleanup)
        setup, workload, planner = parts.setup, parts.workload, parts.planner
        check_best_metric(setup.config.checkpoints.best_metric, workload.evaluators)
        identity = parts.identity | ({"command": command} if command else {})
        check_before_joining(setup.path, setup.config, planner, identity, setup.origin)
        size, build_step = prepare_step(parts)
        join()
        cleanup.callback((step := build_step()).close)
        callbacks = [*callbacks, *map(CustomCallback, parts.objects.callbacks)]
        trainer = _trainer(parts, identity, step, size, callbacks)
        earlier = EarlierStages(setup, workload, identity)
        job = TrainingJob(trainer, planner, identity, workload.check_replicas, earlier)
        reached = _run(job, trainer, setup)
        if parts.objects.model is not None and trainer.state.cursor.step != reached:
            job.load_weights(reached)
        return setup.path, reached


def _trainer(
    parts: RunParts,
    identity: Identity,
    step: Step[Any],
    size: MicroBatchSize,
    callbacks: Sequence[Callback],
) -> Trainer:
    setup, workload, budget = parts.setup, parts.workload, parts.budget
    config, model, state = setup.config, workload.model, parts.state_for(step)
    directory = RunDirectory(
        setup.path,
        state,
        functools.partial(open_run, setup.path, config, parts.planner, identity),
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
        keeps_start=model.fine_tuning_lr is not None or config.batch.bitwise,  # To replay from.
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
