"""An objective for each dataset of a mixture, whose every batch comes from one of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hvdclip.data.batch import LoadedBatch
from hvdclip.distributed.group import Group
from hvdclip.models.compute import Compute
from hvdclip.training.objectives.base import Batch, Encoded, Objective

# Each row's source, in a batch and among its features. It stays on the host, which branches on it.
_SOURCE = "source"


class SourceObjective(Objective):
    def __init__(self, objectives: Sequence[Objective]) -> None:
        """They train the same network."""
        self._objectives, self.network = objectives, objectives[0].network
        self.embeddings = objectives[0].embeddings
        self.side_transforms = {k: x for one in objectives for k, x in one.side_transforms.items()}
        self.depends_on_shares = any(x.depends_on_shares for x in objectives)

    def collate(self, rows: LoadedBatch) -> Batch:
        (source,) = set(rows.sources)
        return self._objectives[source].collate(rows) | {_SOURCE: torch.tensor(rows.sources)}

    def pin(self, batch: Batch, compute: Compute) -> Batch:
        return _keeping_source(batch, lambda rest: self._objectives[0].pin(rest, compute))

    def to_device(self, batch: Batch, compute: Compute) -> Batch:
        return _keeping_source(batch, lambda rest: self._objectives[0].to_device(rest, compute))

    def encode(self, batch: Batch) -> Encoded:
        encoded = self._of(batch).encode(batch)
        return Encoded(encoded.features | {_SOURCE: batch[_SOURCE]}, encoded.sample_term)

    def encode_targets(self, batch: Batch) -> dict[str, Tensor]:
        return self._of(batch).encode_targets(batch)

    def count(self, batch: Batch) -> int:
        return self._of(batch).count(batch)

    def join(self, name: str, parts: Sequence[dict[str, Tensor]]) -> list[Tensor]:
        """A source gives only the features that its own loss takes."""
        return [x[name] for x in parts if name in x]

    def arguments(self) -> dict[str, Tensor]:
        return {name: x for one in self._objectives for name, x in one.arguments().items()}

    def global_term(self, inputs: dict[str, Tensor], group: Group) -> Tensor:
        own = inputs[_SOURCE][:1].tolist() or [-1]  # A worker without rows must ask the others.
        (source,) = {x for (x,) in group.gather_integers(own, "objective.source")} - {-1}
        return self._objectives[source].global_term(inputs, group)

    def after_update(self) -> None:
        self._objectives[0].after_update()

    def _of(self, batch: Batch) -> Objective:
        return self._objectives[int(batch[_SOURCE][0])]


def _keeping_source(batch: Batch, move: Callable[[Batch], Batch]) -> Batch:
    rest = dict(batch)
    # A copy, which does not hold the loader's memory. A batch of bad samples is empty.
    kept = {_SOURCE: rest.pop(_SOURCE).clone()} if batch else {}
    return move(rest) | kept
