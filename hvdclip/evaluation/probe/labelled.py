"""Features with their targets."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Labelled:
    vectors: Tensor
    targets: Tensor
    """Class numbers [n], or a mask [n, classes]."""

    def __getitem__(self, rows: Tensor) -> Labelled:
        """A mask of all rows costs no copy."""
        if rows.dtype == torch.bool and rows.all():
            return self
        return Labelled(self.vectors[rows], self.targets[rows])

    def __add__(self, other: Labelled) -> Labelled:
        return Labelled(
            torch.cat([self.vectors, other.vectors]), torch.cat([self.targets, other.targets])
        )
