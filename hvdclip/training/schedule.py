"""The learning rate, as a pure function of the step."""

from __future__ import annotations

import math
from dataclasses import dataclass

from hvdclip.config.training import ScheduleConfig


@dataclass(frozen=True)
class Carryover:
    """What the settings of an amended run do not tell about its past."""

    first_step: int = 0
    """How many steps were done when the present data began."""
    first_epoch: int = 0
    """The epoch that began then."""
    warmup_steps: int | None = None
    """The length of a warm-up that was a fraction of the run, and has ended."""


@dataclass(frozen=True)
class Schedule:
    config: ScheduleConfig
    peak: float
    steps_per_epoch: int
    carryover: Carryover = Carryover()

    @property
    def total(self) -> int:
        epochs = (self.config.epochs or 0) - self.carryover.first_epoch
        return self.config.steps or self.carryover.first_step + epochs * self.steps_per_epoch

    @property
    def warmup(self) -> int:
        if self.carryover.warmup_steps is not None:
            return self.carryover.warmup_steps
        given = self.config.warmup
        return round(given * self.total) if given < 1 else int(given)

    @property
    def depends_on_total(self) -> bool:
        """If not, a run can be made longer and still be the run that it would have been."""
        is_fraction = 0 < self.config.warmup < 1 and self.carryover.warmup_steps is None
        return self.config.lr_scheduler != "const" or is_fraction

    def lr(self, step: int) -> float:
        """For the update that follows `step` finished ones."""
        config = self.config
        if step < self.warmup:
            return self.peak * step / self.warmup
        if config.lr_scheduler == "cosine":
            progress = (step - self.warmup) / max(1, self.total - self.warmup)
            return self.peak * max(0, (1 + math.cos(2 * math.pi * config.lr_cycles * progress)) / 2)
        if config.lr_scheduler == "const":
            return self.peak
        epochs = config.epochs_cooldown
        cooldown = self.total / 5 if epochs is None else epochs * self.steps_per_epoch
        left = min(1, (self.total - step) / max(1, cooldown))
        span = self.peak - config.lr_cooldown_end
        return config.lr_cooldown_end + span * left**config.lr_cooldown_power
