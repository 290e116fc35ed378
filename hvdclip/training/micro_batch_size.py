"""The most samples that this worker encodes at once, which shrinks when memory runs out."""

from __future__ import annotations

import logging

import torch
from torch import nn

from hvdclip.config.training import BatchConfig
from hvdclip.errors import UserError
from hvdclip.training.objectives.trace import running_statistics

log = logging.getLogger(__name__)

_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d


class MicroBatchSize:
    """It lives through resets, and never grows back."""

    def __init__(
        self,
        limit: int,
        device: torch.device,
        *,
        why_fixed: str | None = None,
        depends_on_cuts: bool = False,
    ) -> None:
        self.limit, self._device = limit, device
        self._why_fixed, self._depends_on_cuts = why_fixed, depends_on_cuts
        self._news = 0

    def take_news(self) -> int:
        """The limit, if it has been halved since the last call, and else 0."""
        news, self._news = self._news, 0
        return news

    def halve(self, share: int, global_batch_size: int) -> None:
        """This worker has run out of memory on a `share` of so many rows."""
        in_use, trouble = min(self.limit, share), f"{self._device} ran out of memory"
        if in_use <= 1:
            raise UserError(
                f"{trouble}, even with one sample at a time. Try --grad-checkpointing, a smaller "
                "model or a smaller --global-batch-size, and look for other processes that use it."
            )
        half = -(-in_use // 2)
        if self._why_fixed:
            raise UserError(
                f"{trouble}, and smaller micro-batches would change the result, because "
                f"{self._why_fixed}. Try --grad-checkpointing, or a new run with --batch-size "
                f"{half} --global-batch-size {global_batch_size}."
            )
        self.limit = self._news = half
        effect = "The result changes only by rounding."
        if self._depends_on_cuts:
            effect = "Dropout draws other masks from here on, as with another number of workers."
        log.warning(
            f"{trouble} with micro-batches of {in_use:,}, so this worker redoes the step with "
            f"{half:,}, and keeps to that. {effect}"
        )


def why_cuts_are_fixed(
    network: nn.Module, batch: BatchConfig, *, depends_on_cuts: bool
) -> str | None:
    """The reason, if the amount of memory must not decide where the batch is cut."""
    if batch.fixed_micro_batches:
        return f"the run has {'--bitwise' if batch.bitwise else '--fixed-micro-batches'}"
    has_norm = running_statistics(network) or any(isinstance(x, _NORMS) for x in network.modules())
    return "the model has batch norm" if has_norm and depends_on_cuts else None
