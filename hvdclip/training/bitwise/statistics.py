"""Batch norm's running statistics, as the mean of what each micro-batch would make of them.

Every micro-batch starts from the step's first values, so none depends on where the others ran.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from hvdclip.distributed.group import Group

_ONE = 2.0**36  # As an integer, the largest change. That leaves room for 2²⁶ rows.


class StepStatistics:
    """For one attempt at a step. Between its calls the buffers hold the step's first values."""

    def __init__(self, buffers: Sequence[Tensor]) -> None:
        # A graph has saved the buffers, and would refuse a change that it could see.
        self._buffers = [x.data for x in buffers]
        self._first = self._read()
        self._changes: list[tuple[int, Tensor]] = []

    def take_change(self) -> Tensor:
        """What the passes since the last call have done to the buffers, which it undoes."""
        change = self._read() - self._first
        self._write(self._first)
        return change

    def add(self, change: Tensor, rows: int) -> None:
        self._changes.append((rows, change))

    def mean_change(self, group: Group, samples: int) -> Tensor:
        """Over all workers' micro-batches, by their rows. Every worker must call it."""
        if not self._buffers:
            return self._first
        tops = torch.full_like(self._first, torch.finfo(torch.float64).tiny)
        for _, change in self._changes:
            tops = torch.maximum(tops, change.abs())
        tops = group.reduce(tops, "step.statistics.tops", "max")
        sums = torch.zeros_like(tops, dtype=torch.int64)
        for rows, change in self._changes:
            sums += rows * (change / tops * _ONE).round().long()
        return group.reduce(sums, "step.statistics").double() / samples / _ONE * tops

    def apply(self, change: Tensor) -> None:
        self._write(self._first + change)

    def _read(self) -> Tensor:
        parts = [x.flatten().double() for x in self._buffers]
        return torch.cat(parts) if parts else torch.zeros(0, dtype=torch.float64)

    def _write(self, values: Tensor) -> None:
        parts = values.split([x.numel() for x in self._buffers]) if self._buffers else ()
        for buffer, part in zip(self._buffers, parts, strict=True):
            buffer.copy_((part if buffer.is_floating_point() else part.round()).view_as(buffer))
