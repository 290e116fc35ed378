"""Gradient caching: this worker's part of the whole batch's gradient, however the batch is cut.

Every micro-batch but the largest is encoded without a graph. The global loss then gives each
feature its true gradient, which goes back through the kept graph, and through each other
micro-batch encoded again with the same random numbers.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from hvdclip.data.randomness import seed_generators
from hvdclip.distributed.group import Group
from hvdclip.models.compute import Compute
from hvdclip.models.memory import release_memory
from hvdclip.training.loss_scaler import LossScaler
from hvdclip.training.objectives.base import Encoded, Objective
from hvdclip.training.objectives.trace import Trace
from hvdclip.training.prefetcher import MicroBatch, Prefetcher

Key = tuple[int, int]  # The seed and the step.


class GradientCache:
    """One attempt at a step. Call `first_pass`, `global_loss` and `second_pass` in turn."""

    def __init__(
        self,
        objective: Objective,
        trace: Trace,
        compute: Compute,
        scaler: LossScaler,
        statistics: list[Tensor],
        key: Key,
    ) -> None:
        """`statistics` are the network's running statistics, which a replay must leave alone."""
        self._objective, self._trace, self._compute = objective, trace, compute
        self._scaler, self._statistics, self.key = scaler, statistics, key
        self._zero = torch.zeros((), device=compute.device, dtype=compute.dtype)
        self.order: list[int] = []
        """The micro-batches of the second pass, by their first rows, as in the dicts below."""
        self._features: dict[int, dict[str, Tensor]] = {}
        self._feature_grads: dict[int, dict[str, Tensor]] = {}
        self._graphs: dict[int, Encoded] = {}
        self._pending_backward: list[tuple[Tensor, Tensor]] = []

    def first_pass(self, batches: Prefetcher) -> None:
        """It holds no collective. An objective without features is only loaded."""
        kept: MicroBatch | None = None
        for micro_batch in batches.first_pass():
            self.order.append(micro_batch.start)
            other: MicroBatch | None = micro_batch
            if kept is None or len(micro_batch.ids) > len(kept.ids):
                kept, other = micro_batch, kept
            if other is not None and self._trace.no_features:
                with torch.no_grad():
                    features = self._encode_targets(other) | self._encode(other).features
                # A view, such as of the labels, would keep the whole micro-batch in memory.
                self._features[other.start] = {name: x.clone() for name, x in features.items()}
        if kept is not None and self._trace.no_features:
            self.order.sort(key=lambda start: start != kept.start)
            targets = self._encode_targets(kept)
            self._graphs[kept.start] = self._encode(kept)
            self._features[kept.start] = targets | self._graphs[kept.start].features

    def global_loss(self, group: Group) -> tuple[Tensor, Tensor]:
        """The global term and the logit scale. Every worker must call it."""
        loss, arguments = self._zero, self._objective.arguments()
        logit_scale = arguments.get("logit_scale", loss + math.nan).detach()
        if not self._trace.no_features:
            return loss, logit_scale
        features = {start: self._features.pop(start) for start in sorted(self._features)}
        parts = list(features.values())
        inputs = {
            name: torch.cat([none, *(x.detach() for x in self._objective.join(name, parts))])
            for name, none in self._trace.no_features.items()
        } | {name: x.detach() for name, x in arguments.items()}
        for tensor in inputs.values():
            tensor.requires_grad_(tensor.is_floating_point())
        seed_step(self._compute, self.key, "loss")
        loss = self._objective.global_term(inputs, group)
        self._scaler.scaled(loss).backward()
        found = {name: x.grad for name, x in inputs.items() if x.grad is not None}
        cut = {
            name: found[name].split([len(x[name]) for x in parts])
            for name in found
            if name not in arguments and features
        }
        for i, start in enumerate(features):
            self._feature_grads[start] = {name: pieces[i] for name, pieces in cut.items()}
        self._pending_backward += [(x, found[k]) for k, x in arguments.items() if k in found]
        return loss.detach(), logit_scale

    def second_pass(self, batches: Prefetcher, count: int) -> Tensor:
        """Leaves this worker's part of the gradient in `.grad`, and returns its part of the
        per-sample term, whose global divisor is `count`. It waits for no other worker."""
        sample_term = self._zero.clone()
        for start in self.order:
            is_replay = start not in self._graphs and bool(self._trace.no_features)
            with self._statistics_left_alone() if is_replay else contextlib.nullcontext():
                encoded = self._graphs.pop(start, None) or self._encode(batches.get(start))
                feature_grads = self._feature_grads.pop(start, {})
                # The arguments' gradients ride along: Horovod counts the passes of a parameter.
                sample_term += self._backpropagate(encoded, feature_grads, count)
        self._backward()
        return sample_term

    def clear(self) -> None:
        """Frees the graphs and features of an attempt that has failed."""
        for part in (self._features, self._feature_grads, self._graphs, self._pending_backward):
            part.clear()

    def give_up(self, batches: Prefetcher) -> None:
        """The attempt has run out of memory, and the next must need less."""
        self.clear()
        batches.halve()
        release_memory()

    def _encode(self, micro_batch: MicroBatch) -> Encoded:
        seed_step(self._compute, self.key, micro_batch.start)
        batch = self._objective.to_device(micro_batch.batch, self._compute)
        with self._compute.autocast():
            return self._objective.encode(batch)

    def _encode_targets(self, micro_batch: MicroBatch) -> dict[str, Tensor]:
        """The prefetcher has sent the batch to the device."""
        with self._compute.autocast():
            return self._objective.encode_targets(micro_batch.batch)

    def _backpropagate(
        self, encoded: Encoded, feature_grads: dict[str, Tensor], count: int
    ) -> Tensor:
        """One micro-batch's backward pass. Returns its part of the per-sample term."""
        found = ((x, feature_grads.get(name)) for name, x in encoded.features.items())
        self._pending_backward += [(x, grad) for x, grad in found if grad is not None]
        part = self._zero
        if encoded.sample_term is not None:
            part = encoded.sample_term / max(count, 1)
            self._pending_backward.append((self._scaler.scaled(part), torch.ones_like(part)))
        self._backward()
        return part.detach()

    def _backward(self) -> None:
        """One pass for all pending (output, gradient) pairs. A locked tower's need none."""
        pairs = [pair for pair in self._pending_backward if pair[0].requires_grad]
        self._pending_backward.clear()
        if pairs:
            torch.autograd.backward([x for x, _ in pairs], [grad for _, grad in pairs])

    @contextlib.contextmanager
    def _statistics_left_alone(self) -> Iterator[None]:
        before = [x.clone() for x in self._statistics]
        yield
        put_back(self._statistics, before)


def seed_step(compute: Compute, key: Key, place: int | str) -> None:
    """A model, a loss or an optimiser that draws then draws alike on any worker."""
    compute.seed(seed_generators(*key, place))


def put_back(buffers: list[Tensor], copies: list[Tensor]) -> None:
    for buffer, before in zip(buffers, copies, strict=True):
        buffer.copy_(before)
