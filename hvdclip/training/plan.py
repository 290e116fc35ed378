"""The batches and learning rates of a whole run, and each worker's share of a batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from hvdclip.config.training import BatchConfig, ScheduleConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.sampler import Sampler
from hvdclip.training.schedule import Schedule


@dataclass(frozen=True)
class TrainingPlan:
    global_batch_size: int
    batch: BatchConfig
    sampler: Sampler
    schedule: Schedule

    @classmethod
    def from_config(
        cls,
        global_batch_size: int,
        *,
        dataset: Dataset,
        batch: BatchConfig,
        schedule: ScheduleConfig,
        peak_lr: float,
        epoch_samples: int | None = None,
        shuffle_block: int | None = None,
    ) -> TrainingPlan:
        sampler = Sampler(
            dataset,
            seed=batch.seed,
            batch_size=global_batch_size,
            epoch_samples=epoch_samples,
            block=shuffle_block,
        )
        rates = Schedule(schedule, peak_lr, sampler.steps_per_epoch)
        return cls(global_batch_size, batch, sampler, rates)

    @property
    def steps(self) -> int:
        return self.schedule.total

    @property
    def end(self) -> int:
        """The step at which this job stops."""
        return min(self.steps, self.schedule.config.stop_at_step or self.steps)

    def micro_batches(self, rank: int, size: int) -> list[range]:
        limit, fixed = self.batch.batch_size, self.batch.fixed_micro_batches
        return micro_batches(self.global_batch_size, limit, rank, size, fixed=fixed)


# From the global batch size, which a new run settles only when its workers have met.
Planner = Callable[[int], TrainingPlan]


def micro_batches(total: int, limit: int, rank: int, size: int, *, fixed: bool) -> list[range]:
    """This worker's rows of a batch of `total`, in pieces of at most `limit`. There may be none.

    With `fixed` the cuts fall at multiples of `limit` at any worker count.
    """
    if fixed:
        pieces = _share(-(-total // limit), rank, size)
        rows = range(pieces.start * limit, min(total, pieces.stop * limit))
    else:
        rows = _share(total, rank, size)
    return [rows[start : start + limit] for start in range(0, len(rows), limit)]


def _share(count: int, rank: int, size: int) -> range:
    """Longer shares come first, as in Horovod's reducescatter."""
    even, longer = divmod(count, size)
    start = rank * even + min(rank, longer)
    return range(start, start + even + (rank < longer))
