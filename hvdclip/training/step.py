"""One update from the exact gradient of the whole batch, however the batch is cut.

This is gradient caching. Every micro-batch but the largest is encoded without a graph. The global
loss then gives each feature its true gradient, which goes back through the kept graph, and through
each other micro-batch encoded again with the same random numbers. Gradients are summed over
workers. A parameter that no worker's samples reach has no gradient, so the optimiser skips it.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from hvdclip.config.training import GradientConfig
from hvdclip.data.randomness import seed_generators
from hvdclip.distributed.group import Group
from hvdclip.distributed.horovod.optimizer import GradientSum
from hvdclip.distributed.sparse_allreduce import large_tables, sum_used_rows
from hvdclip.errors import JobStop
from hvdclip.models.compute import Compute
from hvdclip.training.objectives.base import Encoded, Objective
from hvdclip.training.objectives.trace import Trace, running_statistics
from hvdclip.training.optimizer import lr_factors, trained_parameters
from hvdclip.training.prefetcher import MicroBatch
from hvdclip.training.stopwatch import Stopwatch

_MOST_OVERFLOWS = 40  # Each halves the scale, which starts at 2¹⁶.


class NonFinite(JobStop):
    """Raised on all workers alike, before any weight has moved."""


@dataclass(frozen=True)
class StepOutput:
    loss: float | None = None
    grad_norm: float | None = None
    logit_scale: float | None = None


class TrainStep:
    def __init__(
        self,
        objective: Objective,
        trace: Trace,
        compute: Compute,
        optimizer: Optimizer,
        config: GradientConfig,
        *,
        overlap: bool = True,
    ) -> None:
        """Build it once the job has been joined. `optimizer` holds its peak learning rates.

        With `overlap`, gradients are sent during the last backward pass, and otherwise after it.
        """
        self._overlap = overlap
        self.objective, self.compute, self.optimizer = objective, compute, optimizer
        self.scaler = torch.amp.GradScaler(compute.device.type, enabled=compute.precision == "amp")
        self._trace, self._clip = trace, config.grad_clip_norm
        self._lr_factors = lr_factors(optimizer)
        self._statistics = running_statistics(objective.network)
        trained = trained_parameters(objective.network)
        large = set(large_tables(objective.network))
        self._parameters = list(trained.values())
        self._tables = {name: x for name, x in trained.items() if x in large}
        self._table_visits = _Visits(self._tables.values())
        self._sum = GradientSum(
            trained, left_out=self._tables.values(), as_float16=config.fp16_allreduce
        )

    def reset(self) -> None:
        """Call it in each new group, since a failed step leaves gradients in flight."""
        self._sum.drop()

    def close(self) -> None:
        """Takes the hooks off the model, which its owner may go on to use."""
        self._sum.remove_hooks()
        self._table_visits.remove_hooks()

    def step(
        self,
        group: Group,
        micro_batches: Sequence[MicroBatch],
        *,
        lr: float,
        key: tuple[int, int],
        count: int,
        watch: Stopwatch,
    ) -> StepOutput:
        """Every worker must call it, with or without micro-batches. `group` sums gradients.

        `key` is (seed, step), and `count` the sum of `Objective.count` over the global batch.
        The weights move after the last collective, so a failure finds them intact.
        """
        work = [x for x in micro_batches if x.ids]
        statistics = [x.clone() for x in self._statistics]
        for _ in range(_MOST_OVERFLOWS):
            loss, logit_scale = self._find_gradients(group, work, key, max(count, 1), watch)
            parameters = self._sum_gradients(group)
            watch.lap("allreduce")
            self.scaler.unscale_(self.optimizer)
            norm = torch.nn.utils.get_total_norm([x.grad for x in parameters if x.grad is not None])
            # The step's one wait for the device. Every worker reads the same numbers.
            numbers = torch.stack(
                [x.reshape(()).to(norm) for x in (loss, norm, logit_scale)]
            ).tolist()
            if math.isfinite(numbers[0]) and math.isfinite(numbers[1]):
                self._seed(key, "update")
                self._update(parameters, norm, lr)
                watch.lap("update")
                return StepOutput(*numbers)
            self._sum.drop()
            self._put_back(statistics)
            if not (self.scaler.is_enabled() and math.isfinite(numbers[0])):
                break
            self.scaler.update()
        raise NonFinite(f"the loss is {numbers[0]:.4g} and the gradient norm {numbers[1]:.4g}")

    def _sum_gradients(self, group: Group) -> list[torch.nn.Parameter]:
        """Returns the parameters that have one, since some worker's samples reached them."""
        mine = {x for x in self._parameters if x.grad is not None}
        mine -= set(self._tables.values()) - self._table_visits.seen
        reached = self._sum.synchronize(group, mine)
        for name, table in self._tables.items():
            if table.grad is not None:
                sum_used_rows(group, table.grad, f"step.{name}")
        return [x for x in self._parameters if x in reached]

    def _update(self, parameters: list[torch.nn.Parameter], norm: Tensor, lr: float) -> None:
        if self._clip is not None:
            torch.nn.utils.clip_grads_with_norm_(parameters, self._clip, norm)
        for settings, factor in zip(self.optimizer.param_groups, self._lr_factors, strict=True):
            settings["lr"] = lr * factor
        self.optimizer.step()
        # With no gradient to judge by, the scaler would refuse.
        self.scaler.update(None if parameters else self.scaler.get_scale())
        self.objective.after_update()
        # The C library would map so large a tensor anew in every step, a page fault at a time.
        kept = [(x, x.grad) for x in self._tables.values() if x.grad is not None]
        self._sum.drop()
        for table, gradient in kept:
            table.grad = gradient.zero_()

    def _find_gradients(
        self,
        group: Group,
        work: list[MicroBatch],
        key: tuple[int, int],
        count: int,
        watch: Stopwatch,
    ) -> tuple[Tensor, Tensor]:
        """Leaves this worker's part in `.grad`. Returns the global loss and the logit scale."""
        self._sum.expect_passes(len(work) if self._overlap else sys.maxsize)
        self._table_visits.seen.clear()
        kept = max(range(len(work)), key=lambda i: len(work[i].ids), default=0)
        passes = sorted(range(len(work)), key=lambda i: i != kept)
        loss = torch.zeros((), device=self.compute.device, dtype=self.compute.dtype)
        self.scaler.scale(loss)  # The scaler must have scaled something, even on an empty share.
        arguments = self.objective.arguments()
        logit_scale = arguments.get("logit_scale", loss + math.nan).detach()
        graphs: dict[int, Encoded] = {}
        feature_grads: list[dict[str, Tensor]] = [{} for _ in work]
        pending_backward: list[tuple[Tensor, Tensor]] = []
        if self._trace.no_features:
            with torch.no_grad():
                features = {i: self._encode(work[i], key).features for i in passes[1:]}
            if work:
                graphs[kept] = self._encode(work[kept], key)
                features[kept] = graphs[kept].features
            watch.lap("encode")
            in_order = [features.pop(i) for i in range(len(work))]
            self._seed(key, "loss")
            loss, feature_grads, pending_backward = self._global_term(group, in_order, arguments)
            watch.lap("loss")
        sample_term = torch.zeros_like(loss)
        for i in passes:
            with self._statistics_left_alone(i not in graphs and bool(self._trace.no_features)):
                encoded = graphs.pop(i, None) or self._encode(work[i], key)
                pending_backward += [
                    (encoded.features[name], grad) for name, grad in feature_grads[i].items()
                ]
                if encoded.sample_term is not None:
                    part = encoded.sample_term / count
                    pending_backward.append((self.scaler.scale(part), torch.ones_like(part)))
                    sample_term += part.detach()
                # The arguments' gradients ride along: Horovod counts the passes of a parameter.
                _backward(pending_backward)
        _backward(pending_backward)
        watch.lap("encode")
        if self._trace.has_sample_term:
            loss = loss + group.reduce(sample_term[None], "step.sample_term")[0]
        return loss, logit_scale

    def _global_term(
        self, group: Group, features: list[dict[str, Tensor]], arguments: dict[str, Tensor]
    ) -> tuple[Tensor, list[dict[str, Tensor]], list[tuple[Tensor, Tensor]]]:
        """The loss, and its scaled gradient for each micro-batch's features and each argument."""
        inputs = {
            name: torch.cat([none, *(x[name].detach() for x in features)])
            for name, none in self._trace.no_features.items()
        } | {name: x.detach() for name, x in arguments.items()}
        for tensor in inputs.values():
            tensor.requires_grad_(tensor.is_floating_point())
        loss = self.objective.global_term(inputs, group)
        self.scaler.scale(loss).backward()
        found = {name: x.grad for name, x in inputs.items() if x.grad is not None}
        cut = {
            name: found[name].split([len(x[name]) for x in features])
            for name in found
            if name not in arguments and features
        }
        feature_grads = [
            {name: parts[i] for name, parts in cut.items()} for i in range(len(features))
        ]
        return (
            loss.detach(),
            feature_grads,
            [(x, found[k]) for k, x in arguments.items() if k in found],
        )

    def _encode(self, micro_batch: MicroBatch, key: tuple[int, int]) -> Encoded:
        self._seed(key, micro_batch.start)
        batch = self.objective.to_device(micro_batch.batch, self.compute)
        with self.compute.autocast():
            return self.objective.encode(batch)

    def _seed(self, key: tuple[int, int], place: int | str) -> None:
        """A model, a loss or an optimiser that draws then draws alike on any worker."""
        self.compute.seed(seed_generators(*key, place))

    @contextlib.contextmanager
    def _statistics_left_alone(self, is_replay: bool) -> Iterator[None]:
        before = [x.clone() for x in self._statistics] if is_replay else None
        yield
        if before is not None:
            self._put_back(before)

    def _put_back(self, statistics: list[Tensor]) -> None:
        for buffer, before in zip(self._statistics, statistics, strict=True):
            buffer.copy_(before)


class _Visits:
    """Which tables backward has reached. `.grad` does not tell, as theirs is kept between steps."""

    def __init__(self, tables: Iterable[Tensor]) -> None:
        self.seen: set[Tensor] = set()
        self._nodes = {x: torch.autograd.graph.get_gradient_edge(x).node for x in tables}
        self._hooks = [
            node.register_hook(lambda *_, table=table: self.seen.add(table))
            for table, node in self._nodes.items()
        ]

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._nodes.clear()


def _backward(pending_backward: list[tuple[Tensor, Tensor]]) -> None:
    """One pass for all (output, gradient) pairs, which it takes out of the list."""
    pairs = [
        pair for pair in pending_backward if pair[0].requires_grad
    ]  # A locked tower's need none.
    pending_backward.clear()
    if pairs:
        torch.autograd.backward([x for x, _ in pairs], [grad for _, grad in pairs])
