"""The batches and learning rates of a whole run, and each worker's share of a batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from hvdclip.config.training import BatchConfig, ScheduleConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.sampler import Sampler
from hvdclip.training.schedule import Carryover, Schedule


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

    def after(self, carryover: Carryover) -> TrainingPlan:
        """The plan of these settings, where an amendment has brought them in."""
        return replace(self, schedule=replace(self.schedule, carryover=carryover))

    @property
    def steps(self) -> int:
        return self.schedule.total

    @property
    def end(self) -> int:
        """The step at which this job stops."""
        return min(self.steps, self.schedule.config.stop_at_step or self.steps)

    def place_of(self, step: int) -> tuple[int, int]:
        """The epoch, and the batch in it, of the update that follows `step` finished ones."""
        past = self.schedule.carryover
        epochs, epoch_step = divmod(step - past.first_step, self.sampler.steps_per_epoch)
        return past.first_epoch + epochs, epoch_step


# From the global batch size, which a new run settles only when its workers have met.
Planner = Callable[[int], TrainingPlan]
