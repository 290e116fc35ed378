"""Gradient caching in which each micro-batch's gradient is the same bits wherever it is computed.

The first pass always builds a graph, since a kernel may round differently without one, and keeps as
many as there is room for. Each micro-batch has a backward pass of its own.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from hvdclip.distributed.group import Group, SingleProcess
from hvdclip.elastic.replicas import checksum
from hvdclip.models.compute import Compute
from hvdclip.models.memory import release_memory
from hvdclip.training.bitwise.cross_check import Checksums
from hvdclip.training.bitwise.graph_budget import GraphBudget
from hvdclip.training.bitwise.integer_sum import IntegerSum, Term
from hvdclip.training.bitwise.statistics import StepStatistics
from hvdclip.training.bitwise.whole_batch import WholeBatch
from hvdclip.training.gradient_cache import GradientCache, Key, seed_step
from hvdclip.training.loss_scaler import LossScaler
from hvdclip.training.objectives.base import Encoded, Objective
from hvdclip.training.objectives.trace import Trace
from hvdclip.training.prefetcher import MicroBatch, Prefetcher

LOSS = -1  # In place of a first row, for the gradient that the loss gives to weights directly.


@dataclass(frozen=True)
class Part:
    """What one micro-batch, or the loss, adds to the step."""

    start: int
    loss: Tensor
    term: Term


class BitwiseCache(GradientCache):
    """Call `first_pass`, `gather`, `find_loss` and `find_parts` in turn."""

    whole: WholeBatch
    logit_scale: Tensor

    def __init__(
        self,
        objective: Objective,
        trace: Trace,
        compute: Compute,
        scaler: LossScaler,
        statistics: list[Tensor],
        key: Key,
        *,
        gradients: IntegerSum,
        budget: GraphBudget,
    ) -> None:
        super().__init__(objective, trace, compute, scaler, statistics, key)
        self._gradients, self._budget = gradients, budget
        self.statistics = StepStatistics(statistics)
        self._changes: dict[int, Tensor] = {}
        self._samples: dict[int, int] = {}
        self._graph_bytes: list[int] = []
        self._parts: dict[int, Part] = {}

    def first_pass(self, batches: Prefetcher) -> None:
        sizes, total = self._graph_bytes, 0
        for micro_batch in batches.first_pass():
            start, size = micro_batch.start, self._budget.bytes_for(micro_batch.batch)
            while sizes and total + size > self._budget.room:
                self._graphs.popitem()
                total -= sizes.pop()
            sizes.append(size)
            total += size
            self.order.append(start)
            self._features[start], self._graphs[start], change = self._first_encoding(micro_batch)
            self._changes[start], self._samples[start] = change, _samples_of(micro_batch)
            self.statistics.add(change, len(micro_batch.ids))
        self.order.sort(key=lambda start: start not in self._graphs)

    def gather(self, group: Group) -> None:
        """Every worker must call it."""
        self.whole = WholeBatch(group, self._features, self._trace.no_features, self._compute.dtype)

    def find_loss(self, *, is_added: bool, is_checked: bool) -> Part:
        """All workers compute the same, and one of them adds its gradient to the sum."""
        arguments = self._objective.arguments()
        seed_step(self._compute, self.key, "loss")
        loss = self._objective.global_term(self.whole.features | arguments, SingleProcess())
        with self._gradients.term(is_added=is_added, is_checked=is_checked) as term:
            self._scaler.scaled(loss).backward()
        self.logit_scale = arguments.get("logit_scale", loss + math.nan).detach()
        self._parts[LOSS] = Part(LOSS, loss.detach(), term)
        return self._parts[LOSS]

    def find_parts(self, batches: Prefetcher, count: int, checked: Collection[int]) -> list[Part]:
        """The second pass. It waits for no other worker."""
        for start in self.order:
            encoded = self._graphs.pop(start, None) or self._encode(batches.get(start))
            self._parts[start] = self._part(start, encoded, count, True, start in checked)
            del encoded  # What the backward pass has not reached still holds memory.
        return [self._parts[start] for start in self.order]

    def checksums_of_own(self, start: int) -> Checksums:
        """Of a micro-batch that `find_parts` was told to check."""
        results = self._checksum(self._features[start], self._changes[start], self._parts[start])
        return Checksums(self._samples[start], results)

    def checksums_anew(self, micro_batch: MicroBatch, count: int) -> Checksums:
        """The same from both passes over any worker's micro-batch. It adds nothing to the step."""
        samples = _samples_of(micro_batch)
        if not micro_batch.ids:
            return Checksums(samples)
        features, encoded, change = self._first_encoding(micro_batch)
        if not self.whole.has_shapes_of(micro_batch.start, features):
            return Checksums(samples, checksum(features))
        part = self._part(micro_batch.start, encoded, count, False, True)
        return Checksums(samples, self._checksum(features, change, part))

    def give_up(self, batches: Prefetcher) -> None:
        self.statistics.take_change()
        if len(self._graph_bytes) < 2:
            return super().give_up(batches)
        self.clear()
        self._budget.shrink_below(sum(self._graph_bytes))
        release_memory()

    def _first_encoding(self, micro_batch: MicroBatch) -> tuple[dict[str, Tensor], Encoded, Tensor]:
        """Its features without their graph and with it, and its change of the statistics."""
        with torch.no_grad():
            targets = self._encode_targets(micro_batch)
        encoded = self._encode(micro_batch)
        # A view, such as of the labels, would keep the whole micro-batch in memory.
        features = {name: x.detach().clone() for name, x in (targets | encoded.features).items()}
        return features, encoded, self.statistics.take_change()

    def _part(
        self, start: int, encoded: Encoded, count: int, is_added: bool, is_checked: bool
    ) -> Part:
        with self._gradients.term(is_added=is_added, is_checked=is_checked) as term:
            loss = self._backpropagate(encoded, self.whole.gradients_of(start), count)
        self.statistics.take_change()
        return Part(start, loss, term)

    def _checksum(self, features: dict[str, Tensor], change: Tensor, part: Part) -> int:
        loss = self._parts[LOSS]
        assert part.term.checksum is not None and loss.term.checksum is not None
        gradients = torch.tensor([part.term.checksum % 2**63, loss.term.checksum % 2**63])
        others = {"change": change, "gradients": gradients, "own": part.loss, "loss": loss.loss}
        return checksum(features | {f".{name}": x for name, x in others.items()})


def _samples_of(micro_batch: MicroBatch) -> int:
    return hash(tuple(micro_batch.ids))  # Python does not randomise that of integers.
