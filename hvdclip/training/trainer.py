"""The outer loop: attach to the run folder, then save, evaluate and step until the end."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from hvdclip.config.training import TrainConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.loader import Loader
from hvdclip.distributed.discovery import current_group
from hvdclip.distributed.group import Group
from hvdclip.elastic import job
from hvdclip.elastic.data_outage import DataDiffers, DataOutage
from hvdclip.elastic.lifecycle import Left
from hvdclip.elastic.store import DriverLost
from hvdclip.errors import JobStop, UserError
from hvdclip.models.base import TwoTowerModel
from hvdclip.models.compute import Compute
from hvdclip.runs.layout import Record
from hvdclip.runs.records import event
from hvdclip.training import plan
from hvdclip.training.adamw import accept_state_of
from hvdclip.training.batch_stats import BatchStats, gather_batch_stats
from hvdclip.training.course import Course
from hvdclip.training.display import Display, describe_time
from hvdclip.training.evaluators import Evaluations, Evaluator
from hvdclip.training.keeper import Keeper
from hvdclip.training.non_finite import explain_non_finite
from hvdclip.training.objectives.base import Objective
from hvdclip.training.objectives.trace import depends_on_cuts, first_reached, trace_objective
from hvdclip.training.prefetcher import Prefetcher
from hvdclip.training.profiling import tracing
from hvdclip.training.resume.identity import Identity
from hvdclip.training.step import NonFinite, StepOutput, TrainStep
from hvdclip.training.stopwatch import Stopwatch

log = logging.getLogger(__name__)

# A few bad samples in the first small batches say little about their share of the data.
_FEWEST_SAMPLES_TO_JUDGE = 1000


class Trainer:
    def __init__(
        self,
        run: Path,
        config: TrainConfig,
        *,
        identity: Identity,
        run_exists: bool,
        model: TwoTowerModel,
        objective: Objective,
        source: Dataset,
        loader: Loader,
        compute: Compute,
        initial_weights: Callable[[], dict[str, torch.Tensor]],
        given_weights: Callable[[], dict[str, torch.Tensor]],
        evaluators: Sequence[Evaluator] = (),
    ) -> None:
        """Joins the job once all that is slow has been done. The optimiser's presets are filled.

        `initial_weights` makes the model's again, should the workers' own not be trusted.
        `given_weights` makes those of `--model`.
        """
        self._config, self._objective, self._source = config, objective, source
        self._loader, self._compute = loader, compute
        trial = functools.partial(trace_objective, objective, compute, loader, len(source))
        surveyed = trial()
        job.join()
        self._stepper = TrainStep(objective, surveyed, compute, config.optimizer)
        accept_state_of(
            self._stepper.optimizer, lambda: first_reached(model.network, given_weights, trial)
        )
        parts = model, source, self._stepper, initial_weights
        self._keeper = Keeper(run, config, identity, *parts, run_exists=run_exists)
        self._evaluations = Evaluations(evaluators, self._keeper, config.run.best_metric)
        self._cursor, self._progress = self._keeper.cursor, self._keeper.progress
        self._introduced = False

    def train(self) -> None:
        job_ends = False
        try:
            job.run_call(self._keeper.state, lambda _: self._train_or_save())
            job_ends = True
        except DriverLost:
            self._keeper.save_alone()
            raise
        except torch.OutOfMemoryError:
            raise UserError(self._out_of_memory_advice()) from None
        except JobStop as stop:
            job_ends = not isinstance(stop, Left)
            raise
        finally:
            self._keeper.close(job_ends=job_ends)

    def _train_or_save(self) -> None:
        group, keeper = current_group(sums_gradients=True), self._keeper
        if not keeper.attach(group):
            log.info("%s is already finished. Choose another --name for a new run.", keeper.run)
            return
        try:
            self._train_with(group)
        except (DataOutage, DataDiffers) as stop:
            keeper.save(group)
            keeper.pause(group)
            raise type(stop)(f"{stop} Step {self._cursor.step} is saved in {keeper.run}.") from None

    def _train_with(self, group: Group) -> None:
        keeper, cursor = self._keeper, self._cursor
        assert self._progress.identity is not None
        course = Course.chart(
            self._config, self._source, self._progress.identity["global_batch_size"]
        )
        total, settings = course.schedule.total, self._config.run
        end = min(total, settings.stop_at_step or total)
        self._introduce(group, course)
        keeper.pause(group)
        with (
            contextlib.closing(self._feed(group, course, end)) as feed,
            contextlib.closing(Display(total, settings.log_every_n_steps)) as display,
            tracing(keeper.run if settings.profile and group.rank == 0 else None) as traced,
        ):
            while cursor.step < end:
                keeper.save_if_owed(group)
                self._evaluations.run_due(group, last=False)
                record = self._step(group, course, feed)
                if group.rank == 0:
                    display.show(record)
                traced()
        keeper.save(group)
        self._evaluations.run_due(group, last=cursor.step == total)
        if cursor.step == total:
            keeper.finish(group)
        log.info(
            "%s step %d of %d. %s. Run: %s",
            "Finished" if cursor.step == total else "Stopped at",
            *(cursor.step, total, describe_time(self._progress.seconds), keeper.run),
        )

    def _step(self, group: Group, course: Course, feed: Prefetcher) -> Record:
        keeper, cursor, watch = self._keeper, self._cursor, Stopwatch()
        keeper.attempted = cursor.step + 1
        is_due = keeper.timed_save_is_due()
        micro_batches, roll = gather_batch_stats(group, feed, self._objective, save_is_due=is_due)
        watch.lap("data")
        rate, key = course.schedule.rate(cursor.step), (self._config.batch.seed, cursor.step)
        outcome = StepOutput()
        try:
            if roll.samples:
                outcome = self._stepper.step(
                    group, micro_batches, rate=rate, key=key, count=roll.count, watch=watch
                )
        except NonFinite as trouble:
            keeper.state.restore()
            keeper.save(group)
            advice = explain_non_finite(
                group,
                self._objective,
                self._compute,
                self._source,
                micro_batches,
                lambda ids: self._loader.submit(ids, seed=key[0], epoch=cursor.epoch).result(),
            )
            raise JobStop(
                f"at step {cursor.step + 1} {trouble}. The last good state, step {cursor.step}, is "
                f"saved in {keeper.run}. {advice}"
            ) from None
        record = {
            "step": cursor.step + 1,
            "epoch": cursor.epoch,
            **vars(outcome),
            "lr": rate,
            "samples": roll.samples,
            "batch_digest": roll.digest,
            "world_size": group.size,
            "time": time.time(),
            "seconds": {phase: round(spent, 6) for phase, spent in watch.seconds.items()},
        }
        if self._stepper.scaler.is_enabled():
            record["grad_scale"] = self._stepper.scaler.get_scale()
        cursor.advance(course.order.steps_per_epoch)
        self._account_for(record, roll)
        keeper.commit(group)
        if roll.bad:
            self._stop_if_too_many_are_bad(group, course, roll)
        return record

    def _account_for(self, record: Record, roll: BatchStats) -> None:
        cursor, progress, settings = self._cursor, self._progress, self._config.run
        self._keeper.journal.add("metrics", record)
        for bad in roll.bad:
            self._keeper.journal.add("events", event("bad_sample", cursor.step, **bad))
        progress.bad_samples += len(roll.bad)
        for phase, spent in record["seconds"].items():
            progress.seconds[phase] = progress.seconds.get(phase, 0.0) + spent
        by_steps = settings.save_every_steps and cursor.step % settings.save_every_steps == 0
        by_epochs = settings.save_frequency and cursor.epoch % settings.save_frequency == 0
        if roll.save_is_due or by_steps or (by_epochs and cursor.epoch_step == 0):
            progress.save_wanted = cursor.step

    def _stop_if_too_many_are_bad(self, group: Group, course: Course, roll: BatchStats) -> None:
        bad, seen = self._progress.bad_samples, self._cursor.step * course.batch_size
        limit, last = self._config.reading.max_bad_fraction, roll.bad[-1]
        if bad == len(roll.bad) and group.rank == 0:
            log.warning("left out a bad sample; events.jsonl names each: %s", _describe_bad(last))
        if bad > limit * max(seen, min(_FEWEST_SAMPLES_TO_JUDGE, len(self._source))):
            self._keeper.save(group)
            raise UserError(
                f"{bad} of {seen} samples so far are bad, over --max-bad-fraction {limit}. The "
                f"last: {_describe_bad(last)} Step {self._cursor.step} is saved. Mend the data "
                "(`hvdclip check` lists what is wrong), or raise the limit and continue."
            )

    def _feed(self, group: Group, course: Course, end: int) -> Prefetcher:
        batch = self._config.batch
        rows = plan.micro_batches(
            course.batch_size,
            batch.batch_size,
            group.rank,
            group.size,
            fixed=batch.fixed_micro_batches,
        )
        parts = self._loader, course.order, self._objective, self._compute
        return Prefetcher(*parts, seed=batch.seed, plan=rows, steps=range(self._cursor.step, end))

    def _introduce(self, group: Group, course: Course) -> None:
        if self._introduced:
            return
        self._introduced = True
        log.info(
            f"Training {self._config.model.model} on {len(self._source):,} samples: "
            f"{course.schedule.total:,} steps of {course.batch_size:,}, on {group.size} worker(s), "
            f"{self._compute.device.type}, {self._compute.precision}. Run: {self._keeper.run}"
        )
        if depends_on_cuts(self._objective.network) and not self._config.batch.fixed_micro_batches:
            log.info(
                "This model has dropout or batch norm, so runs at different worker counts agree in "
                "distribution only. --fixed-micro-batches makes them agree step by step."
            )

    def _out_of_memory_advice(self) -> str:
        identity, size = self._progress.identity or {}, self._config.batch.batch_size
        whole = identity.get("global_batch_size", size)
        in_use = min(size, -(-whole // max(1, current_group().size)))
        return (
            f"{self._compute.device} ran out of memory. Try --batch-size {max(1, in_use // 2)} "
            f"--global-batch-size {whole}, which gives the same gradients, or --grad-checkpointing."
        )


def _describe_bad(record: Record) -> str:
    return f"{record['file']}, {record['row']}: {record['reason']}"
