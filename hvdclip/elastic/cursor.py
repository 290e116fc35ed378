"""Where a run stands in its data."""

from __future__ import annotations

from dataclasses import asdict, dataclass


@dataclass
class Cursor:
    """The next batch is number `epoch_step` of `epoch`, both from 0; `step` steps are done."""

    epoch: int = 0
    epoch_step: int = 0
    step: int = 0

    def advance(self, steps_per_epoch: int | None = None) -> None:
        """Count one finished step, and begin the next epoch after `steps_per_epoch` of them."""
        self.step += 1
        self.epoch_step += 1
        if self.epoch_step == steps_per_epoch:
            self.epoch, self.epoch_step = self.epoch + 1, 0

    def state_dict(self) -> dict[str, int]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.epoch, self.epoch_step, self.step = state["epoch"], state["epoch_step"], state["step"]
