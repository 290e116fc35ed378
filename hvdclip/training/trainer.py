"""The one training loop. It is given all its parts."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from hvdclip.distributed.group import Group
from hvdclip.errors import DataUnavailable, UserError
from hvdclip.runs.layout import Record
from hvdclip.runs.records import event
from hvdclip.training.bad_samples import BadSampleLimit, record_bad_samples
from hvdclip.training.batch_stats import BatchStats, gather_batch_stats
from hvdclip.training.callbacks.base import Callback
from hvdclip.training.checkpointer import Checkpointer
from hvdclip.training.micro_batch_size import MicroBatchSize
from hvdclip.training.non_finite import explain_non_finite
from hvdclip.training.plan import TrainingPlan
from hvdclip.training.prefetcher import PrefetchBudget, Prefetcher
from hvdclip.training.run_directory import RunDirectory
from hvdclip.training.slow_workers import SharePolicy, SlowWorkers
from hvdclip.training.state import TrainState
from hvdclip.training.step import NonFinite, Step, StepOutput
from hvdclip.training.stopwatch import Stopwatch
from hvdclip.training.train_data import TrainData
from hvdclip.training.validator import Validator


@dataclass(frozen=True, kw_only=True)
class Trainer:
    state: TrainState
    data: TrainData
    train_step: Step[Any]
    directory: RunDirectory
    checkpointer: Checkpointer
    validator: Validator
    bad_sample_limit: BadSampleLimit
    micro_batch_size: MicroBatchSize
    prefetch_budget: PrefetchBudget
    share_policy: SharePolicy = field(default_factory=SharePolicy)
    callbacks: Sequence[Callback] = ()

    def fit(self, group: Group, plan: TrainingPlan) -> None:
        """Every worker must call it, again after each reset. It goes on from the last commit."""
        cursor = self.state.cursor
        slow = SlowWorkers(self.share_policy, group, plan, self.micro_batch_size, self.directory)
        with self._prefetching(plan, slow) as batches, self._callbacks_running(group, plan):
            self.checkpointer.save_start(group)
            while cursor.step < plan.end:
                self.checkpointer.save_if_due(group)
                self._validate(group, last=False)
                record, stats = self._step(group, plan, batches, slow)
                self._commit(group, record, lambda callback: callback.on_step)
                self._stop_if_too_many_are_bad(group, plan, stats)
            self.checkpointer.save(group)
            self._validate(group, last=cursor.step == plan.steps)

    def _step(
        self, group: Group, plan: TrainingPlan, batches: Prefetcher, slow: SlowWorkers
    ) -> tuple[Record, BatchStats]:
        cursor, watch = self.state.cursor, Stopwatch(self.train_step.compute.device)
        self.state.attempted = cursor.step + 1
        lr, key = plan.schedule.lr(cursor.step), (plan.batch.seed, cursor.step)
        gather_stats = functools.partial(self._gather_stats, group, batches, slow)
        batches.begin_step()
        try:
            output, stats = self.train_step.step(
                group, batches, gather_stats, lr=lr, key=key, watch=watch
            )
        except NonFinite as error:
            self._stop_on_non_finite(group, plan, batches, error)
        slow.measure(cursor.step, watch, waited=batches.waited, loading=batches.loading)
        watch.charge_to_data(batches.waited)
        batches.end_step()
        record = self._describe_step(group, output, lr, stats, watch)
        cursor.advance(plan.sampler.steps_per_epoch)
        self._account_for(group, record, stats)
        return record, stats

    def _gather_stats(
        self, group: Group, batches: Prefetcher, slow: SlowWorkers, outage: DataUnavailable | None
    ) -> BatchStats:
        step = self.state.cursor.step
        stats = gather_batch_stats(
            group,
            batches,
            outage,
            slow.report(batches.first_open_step),
            save_is_due=self.checkpointer.timer_has_run_out(),
            halved_to=self.micro_batch_size.take_news(),
        )
        slow.observe(step, stats.reports)
        for rank, size in stats.halved.items():
            self.directory.note(event("out_of_memory", step, rank=rank, batch_size=size))
        return stats

    def _validate(self, group: Group, *, last: bool) -> None:
        for record in self.validator.run_due(group, last=last):
            self._commit(group, record, lambda callback: callback.on_evaluation)

    def _commit(
        self, group: Group, record: Record, hook: Callable[[Callback], Callable[[Record], None]]
    ) -> None:
        """Commit, let rank 0 write and report the new record, and let workers join or leave."""
        self.state.save()
        self.directory.write_records()
        for callback in self.callbacks if group.rank == 0 else ():
            hook(callback)(record)
        self.checkpointer.pause(group)

    def _describe_step(
        self, group: Group, output: StepOutput, lr: float, stats: BatchStats, watch: Stopwatch
    ) -> Record:
        scaler = self.train_step.scaler
        return {
            "step": self.state.cursor.step + 1,
            "epoch": self.state.cursor.epoch,
            **vars(output),
            "lr": lr,
            "samples": stats.samples,
            "batch_digest": stats.digest,
            "world_size": group.size,
            "time": time.time(),
            "seconds": {phase: round(spent, 6) for phase, spent in watch.seconds.items()},
            **({"grad_scale": scaler.scale} if scaler.enabled else {}),
        }

    def _account_for(self, group: Group, record: Record, stats: BatchStats) -> None:
        seconds = self.state.progress.seconds
        self.state.journal.add("metrics", record)
        record_bad_samples(self.state, stats.bad, warns=group.rank == 0)
        for phase, spent in record["seconds"].items():
            seconds[phase] = seconds.get(phase, 0.0) + spent
        self.checkpointer.note_step(timer_has_run_out=stats.save_is_due)

    def _stop_if_too_many_are_bad(
        self, group: Group, plan: TrainingPlan, stats: BatchStats
    ) -> None:
        bad, seen = self.state.progress.bad_samples, self.state.cursor.step * plan.global_batch_size
        if stats.bad and (complaint := self.bad_sample_limit.complaint(bad, seen, stats.bad[-1])):
            self.checkpointer.save(group)
            raise UserError(f"{complaint} {self.directory.describe_saved()}")

    def _stop_on_non_finite(
        self, group: Group, plan: TrainingPlan, batches: Prefetcher, error: NonFinite
    ) -> NoReturn:
        cursor, loader = self.state.cursor, self.data.loader
        self.state.restore()
        self.checkpointer.save(group)
        advice = explain_non_finite(
            group,
            self.train_step.objective,
            self.train_step.compute,
            self.data.dataset,
            batches.first_pass(),
            lambda ids: loader.submit(ids, seed=plan.batch.seed, epoch=cursor.epoch).result(),
        )
        saved = self.directory.describe_saved()
        raise NonFinite(f"at step {cursor.step + 1} {error}. {saved} {advice}") from error

    def _prefetching(self, plan: TrainingPlan, slow: SlowWorkers) -> contextlib.closing[Prefetcher]:
        objective, compute = self.train_step.objective, self.train_step.compute
        first, limits = self.state.cursor.step, (self.micro_batch_size, self.prefetch_budget)
        return contextlib.closing(
            Prefetcher(self.data, objective, compute, plan, slow.rows_at, first, *limits)
        )

    @contextlib.contextmanager
    def _callbacks_running(self, group: Group, plan: TrainingPlan) -> Iterator[None]:
        with contextlib.ExitStack() as running:
            for callback in self.callbacks if group.rank == 0 else ():
                callback.begin(plan)
                running.callback(callback.end)
            yield
