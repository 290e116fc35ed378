"""The batches and rates of a whole run, which follow from its settings and its global batch."""

from __future__ import annotations

from dataclasses import dataclass

from hvdclip.config.training import TrainConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.sampler import Sampler
from hvdclip.training.schedule import Schedule


@dataclass(frozen=True)
class Course:
    batch_size: int
    order: Sampler
    schedule: Schedule

    @classmethod
    def chart(cls, config: TrainConfig, source: Dataset, batch_size: int) -> Course:
        assert config.optimizer.lr is not None
        order = Sampler(
            source,
            seed=config.batch.seed,
            batch_size=batch_size,
            epoch_samples=config.data.train_num_samples,
        )
        schedule = Schedule(config.schedule, config.optimizer.lr, order.steps_per_epoch)
        return cls(batch_size, order, schedule)
