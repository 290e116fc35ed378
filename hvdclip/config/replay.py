"""Settings of `hvdclip replay`."""

from __future__ import annotations

from dataclasses import dataclass

from hvdclip.config.fields import REQUIRED, flag
from hvdclip.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ReplayCommand:
    run: str = flag(
        REQUIRED, "The folder of a run that has --bitwise.", positional=True, place="path"
    )
    step: int = flag(REQUIRED, "The last step to compute, as metrics.jsonl numbers it.", minimum=1)
    from_step: int | None = flag(
        None,
        "Begin at the last checkpoint that is no later than this step.",
        unset="the last checkpoint before --step",
        minimum=0,
    )
    samples: int = flag(10, "How many of that step's samples to show.", minimum=0)
    device: str | None = flag(
        None, "The device: auto, cpu, cuda or cuda:N.", unset="the run's own --device"
    )

    def __post_init__(self) -> None:
        if self.from_step is not None and self.from_step >= self.step:
            raise UserError(f"--from-step is {self.from_step}, and must be below --step.")
