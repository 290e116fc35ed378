"""The features of the whole batch on every worker, so that no share shapes a sum in the loss."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from hvdclip.distributed.group import Group


class WholeBatch:
    def __init__(
        self,
        group: Group,
        own: Mapping[int, dict[str, Tensor]],
        no_features: Mapping[str, Tensor],
        dtype: torch.dtype,
    ) -> None:
        """Every worker must build it, from its features by each micro-batch's first row.

        Floats get at least `dtype`, so that a worker without rows knows their type.
        """
        names, parts = list(no_features), [own[start] for start in sorted(own)]
        lengths = [[group.rank, k, *(len(own[k].get(x, ())) for x in names)] for k in sorted(own)]
        table = torch.tensor(lengths, dtype=torch.int64).view(len(own), 2 + len(names))
        table = group.gather(table, "step.lengths")
        self.starts_of: dict[int, list[int]] = {}
        """By rank, the first rows of its micro-batches that have a usable sample."""
        self._rows: dict[int, dict[str, slice]] = {}
        ends = table[:, 2:].cumsum(0).tolist()
        for (rank, start, *counts), stops in zip(table.tolist(), ends, strict=True):
            self.starts_of.setdefault(rank, []).append(start)
            places = zip(names, counts, stops, strict=True)
            self._rows[start] = {name: slice(end - count, end) for name, count, end in places}
        self.features: dict[str, Tensor] = {}
        for name, none in no_features.items():
            kind = torch.promote_types(none.dtype, dtype) if none.is_floating_point() else None
            rows = torch.cat([none, *(x[name] for x in parts if name in x)]).to(kind or none.dtype)
            gathered = group.gather(rows, f"step.features.{name}")
            self.features[name] = gathered.requires_grad_(gathered.is_floating_point())

    def gradients_of(self, start: int) -> dict[str, Tensor]:
        """Of one micro-batch's features, after the loss's backward pass."""
        rows = self._rows[start]
        return {name: x.grad[rows[name]] for name, x in self.features.items() if x.grad is not None}

    def not_finite(self) -> set[int]:
        """The first rows of the micro-batches that have such a feature."""
        return {
            start
            for start, rows in self._rows.items()
            if not all(x[rows[name]].isfinite().all() for name, x in self.features.items())
        }

    def has_shapes_of(self, start: int, features: Mapping[str, Tensor]) -> bool:
        rows = self._rows[start]
        return all(len(features.get(name, ())) == x.stop - x.start for name, x in rows.items())
