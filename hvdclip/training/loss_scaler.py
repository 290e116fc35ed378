"""Dynamic loss scaling for float16, with the rule and the stored state of torch's `GradScaler`.

That class keeps its numbers on the device, and the host waits for each one that it reads. A step
learns of an overflow from the gradient norm, which it reads anyway.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_RULE = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 2000}


class LossScaler:
    def __init__(self, *, enabled: bool) -> None:
        self.enabled, self.scale = enabled, 2.0**16 if enabled else 1.0
        self._clean_steps = 0

    def scaled(self, loss: Tensor) -> Tensor:
        return loss * self.scale if self.enabled else loss

    def unscale(self, gradients: Iterable[Tensor]) -> None:
        for gradient in gradients if self.enabled else ():
            gradient.mul_(1 / self.scale)

    def note_overflow(self) -> None:
        self.scale, self._clean_steps = self.scale * _RULE["backoff_factor"], 0

    def note_clean_step(self) -> None:
        self._clean_steps += self.enabled
        if self._clean_steps == _RULE["growth_interval"]:
            self._clean_steps, grown = 0, self.scale * _RULE["growth_factor"]
            self.scale = grown if grown <= torch.finfo(torch.float32).max else self.scale

    def state_dict(self) -> dict[str, Any]:
        state = {"scale": self.scale, **_RULE, "_growth_tracker": self._clean_steps}
        return state if self.enabled else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and self.enabled:
            self.scale, self._clean_steps = state["scale"], state["_growth_tracker"]
