"""The trainer's part that times this worker, names slow workers, and gives them fewer rows."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from hvdclip.clock import seconds_from
from hvdclip.config.fields import MAX_SECONDS
from hvdclip.config.training import BatchConfig, GradientConfig
from hvdclip.distributed.group import Group
from hvdclip.runs.records import event
from hvdclip.training.balancer import Balancer, Report
from hvdclip.training.micro_batch_size import MicroBatchSize
from hvdclip.training.objectives.base import Objective
from hvdclip.training.objectives.trace import running_statistics
from hvdclip.training.plan import TrainingPlan
from hvdclip.training.run_directory import RunDirectory
from hvdclip.training.shares import own_rows
from hvdclip.training.stopwatch import Stopwatch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SharePolicy:
    why_even: str | None = "Shares stay even."
    """For the log, or None if rows may move from slow workers to the others."""
    window_seconds: float = 5.0

    @classmethod
    def from_config(
        cls,
        batch: BatchConfig,
        gradients: GradientConfig,
        objective: Objective,
        *,
        depends_on_cuts: bool,
    ) -> SharePolicy:
        """Timing must not change the result, so no row moves where its place matters."""
        why = None
        if not batch.balance_shares:
            why = "Shares stay even, because of --no-balance-shares."
        elif gradients.fp16_allreduce:
            why = "Shares stay even, because --fp16-allreduce rounds each worker's own sum."
        elif objective.depends_on_shares:
            why = "Shares stay even, because this loss takes negatives from a worker's own rows."
        elif running_statistics(objective.network) and not batch.bitwise:
            why = "Shares stay even, because batch norm's running statistics follow rank 0's rows."
        elif depends_on_cuts and not batch.fixed_micro_batches:
            why = (
                "Shares stay even, because this model has dropout. In a run with "
                "--fixed-micro-batches the other workers could relieve it."
            )
        return cls(why, seconds_from("HVDCLIP_SLOW_SECONDS", cls.window_seconds))


class SlowWorkers:
    """One worker's view, in one group. A reset makes a new one."""

    def __init__(
        self,
        policy: SharePolicy,
        group: Group,
        plan: TrainingPlan,
        size: MicroBatchSize,
        directory: RunDirectory,
    ) -> None:
        self._policy, self._rank, self._directory = policy, group.rank, directory
        self._total, self._size = plan.global_batch_size, size
        unit = size.limit if plan.batch.fixed_micro_batches else 1
        self._balancer = Balancer(self._total, group.size, unit)
        self._busy = self._replay_cost = 0.0
        self._is_disturbed = self._was_saving = False

    def rows_at(self, step: int) -> range:
        """This worker's rows of the batch that follows `step` finished ones."""
        return own_rows(self._balancer.shares_at(step), self._rank)

    def report(self, first_open_step: int) -> Report:
        return Report(
            busy=round(1e6 * self._busy),
            replay_cost=round(1000 * self._replay_cost),
            is_disturbed=self._is_disturbed,
            first_open_step=first_open_step,
            batch_size=self._size.limit,
            may_move_rows=self._policy.why_even is None,
            window=round(1e6 * max(0, min(MAX_SECONDS, self._policy.window_seconds))),
        )

    def observe(self, step: int, reports: Sequence[Report]) -> None:
        """Every worker must call it in `step`, with the same reports."""
        self._was_saving = self._directory.is_saving()
        before = set(self._balancer.slow)
        if len(reports) > 1:
            self._balancer.observe(step, reports)
        if self._rank == 0 and set(self._balancer.slow) != before:
            self._announce(step, before)

    def measure(self, step: int, watch: Stopwatch, *, waited: float, loading: float) -> None:
        """After `step`, for whose data this worker `waited`, and its loaders were `loading`."""
        rows, (first, second) = len(self.rows_at(step)), watch.encoding_seconds()
        # Loaders that only just keep up cause no wait, but could not take more rows either.
        self._busy = max(first + second, loading) if rows else 0
        forward = max(0.0, first - waited)
        replayed = forward * max(0, rows - self._size.limit) / max(1, rows)
        self._replay_cost = forward / max(forward + second - replayed, forward, 1e-9)
        self._is_disturbed = self._was_saving

    def _announce(self, step: int, before: set[int]) -> None:
        slow, shares = self._balancer.slow, self._balancer.shares
        places = [
            {"rank": rank, "host": x["host"], "pid": x["pid"]}
            for rank, x in enumerate(self._directory.processes)
        ]
        for rank in sorted(before ^ set(slow)):
            name = "Rank {rank} (host {host}, pid {pid})".format(**places[rank])
            share = f"It gets {shares[rank]:,} of {self._total:,} rows."
            if rank in slow:
                remedy = self._policy.why_even or share
                log.warning(f"{name} is slow, at {slow[rank]:.0%} of the usual speed. {remedy}")
            else:
                log.info(f"{name} is no longer slow. {share}")
        workers = [
            places[rank] | {"speed": float(f"{speed:.2g}"), "rows": shares[rank]}
            for rank, speed in sorted(slow.items())
        ]
        self._directory.note(event("slow_workers", step, workers=workers))
