"""One update from the exact gradient of the whole batch, summed over the workers.

A parameter that no worker's samples reach has no gradient, so the optimiser skips it.

A worker that runs out of memory halves its micro-batches. In the first pass it starts again by
itself. In the second it still joins the sums, which all workers then discard, and all start again.
"""

from __future__ import annotations

import functools
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hvdclip.config.training import GradientConfig
from hvdclip.distributed.group import Group
from hvdclip.distributed.horovod.names import HorovodInternalError
from hvdclip.elastic.environment import is_elastic
from hvdclip.errors import DataUnavailable, JobStop
from hvdclip.models.compute import Compute
from hvdclip.models.memory import OutOfMemoryGuard
from hvdclip.training.batch_stats import BatchStats
from hvdclip.training.gradient_cache import GradientCache, Key, put_back, seed_step
from hvdclip.training.loss_scaler import LossScaler
from hvdclip.training.network_gradients import NetworkGradients
from hvdclip.training.objectives.base import Objective
from hvdclip.training.objectives.trace import Trace, running_statistics
from hvdclip.training.optimizer import lr_factors
from hvdclip.training.prefetcher import Prefetcher
from hvdclip.training.stopwatch import Stopwatch

_MOST_OVERFLOWS = 40  # Each halves the scale, which starts at 2¹⁶.

Cache = TypeVar("Cache", bound=GradientCache)
Result = TypeVar("Result")


class NonFinite(JobStop):
    """Raised on all workers alike, before any weight has moved."""


@dataclass(frozen=True)
class StepOutput:
    loss: float | None = None
    grad_norm: float | None = None
    logit_scale: float | None = None

    def is_finite(self) -> bool:
        return all(x is not None and math.isfinite(x) for x in (self.loss, self.grad_norm))


@dataclass(frozen=True)
class Summed:
    """The gradients are in `.grad`."""

    parameters: list[nn.Parameter]
    norm_on_device: Tensor
    output: StepOutput
    keep: Callable[[], None] = lambda: None
    """Changes whatever else goes with the update."""


class Gradients(Protocol):
    def zero(self) -> None:
        """After an update."""

    def drop(self) -> None:
        """After an attempt that failed."""

    def remove_hooks(self) -> None: ...


class Step(ABC, Generic[Cache]):
    """The attempts at a step, and the update. A subclass says how gradients are summed."""

    _no_output = StepOutput()

    def __init__(
        self,
        objective: Objective,
        trace: Trace,
        compute: Compute,
        optimizer: Optimizer,
        config: GradientConfig,
        gradients: Gradients,
        after_update: Sequence[Callable[[], None]],
    ) -> None:
        """`optimizer` holds its peak learning rates."""
        self._after_update = [objective.after_update, *after_update]
        self.objective, self.compute, self.optimizer = objective, compute, optimizer
        self.scaler = LossScaler(enabled=compute.precision == "amp")
        self.state_parts: dict[str, Any] = {}
        """What else it has that must be committed, by name."""
        self._trace, self._clip, self._gradients = trace, config.grad_clip_norm, gradients
        self._lr_factors = lr_factors(optimizer)
        self._statistics = running_statistics(objective.network)

    def reset(self) -> None:
        """Call it in each new group, since a failed step leaves gradients in flight."""
        self._gradients.drop()

    def close(self) -> None:
        """Takes the hooks off the model, which its owner may go on to use."""
        self._gradients.remove_hooks()

    def step(
        self,
        group: Group,
        batches: Prefetcher,
        gather_stats: Callable[[DataUnavailable | None], BatchStats],
        *,
        lr: float,
        key: Key,
        watch: Stopwatch,
    ) -> tuple[StepOutput, BatchStats]:
        """Every worker must call it, with or without rows. `group` sums gradients.

        `gather_stats` is the collective that follows the first pass. The weights move after the
        last collective, so a failure finds them intact.
        """
        overflows, statistics = 0, [x.clone() for x in self._statistics]
        while True:
            cache, outage = self._first_pass(group, batches, key)
            watch.lap("encode")
            try:
                stats = gather_stats(outage)
            except Exception:
                put_back(self._statistics, statistics)  # An outage is followed by a checkpoint.
                raise
            if not stats.samples:
                return self._no_output, stats
            summed = self._find_gradients(group, batches, cache, stats, watch)
            if summed and summed.output.is_finite():
                seed_step(self.compute, key, "update")
                summed.keep()
                self._update(summed.parameters, summed.norm_on_device, lr)
                watch.lap("update")
                return summed.output, stats
            self._gradients.drop()
            put_back(self._statistics, statistics)
            if summed:
                overflows += 1
                self._lower_scale(summed.output, overflows)

    @abstractmethod
    def _new_cache(self, key: Key) -> Cache: ...

    @abstractmethod
    def _find_gradients(
        self, group: Group, batches: Prefetcher, cache: Cache, stats: BatchStats, watch: Stopwatch
    ) -> Summed | None:
        """None on all workers, if the step must begin again."""

    def _first_pass(
        self, group: Group, batches: Prefetcher, key: Key
    ) -> tuple[Cache, DataUnavailable | None]:
        while True:
            cache = self._new_cache(key)
            try:
                with OutOfMemoryGuard():
                    cache.first_pass(batches)
                    if group.size > 1:  # Among the loss's collectives, a failure would cost more.
                        room = self._trace.loss_bytes(len(batches.rows), batches.global_batch_size)
                        torch.empty(room, dtype=torch.uint8, device=self.compute.device)
                    return cache, None
            except DataUnavailable as outage:
                return cache, outage
            cache.give_up(batches)

    def _unless_it_fails(
        self, passes: Callable[[], Result], cache: Cache, batches: Prefetcher
    ) -> Result | None:
        """An outage shows again in the next first pass, where all hear of it."""
        try:
            with OutOfMemoryGuard():
                return passes()
        except DataUnavailable:
            cache.clear()
            return None
        cache.give_up(batches)
        return None

    def _unscaled_norm(self, parameters: list[nn.Parameter]) -> Tensor:
        gradients = [x.grad for x in parameters if x.grad is not None]
        self.scaler.unscale(gradients)
        return torch.nn.utils.get_total_norm(gradients)

    def _lower_scale(self, output: StepOutput, overflows: int) -> None:
        loss, norm = output.loss, output.grad_norm
        assert loss is not None
        if not (self.scaler.enabled and math.isfinite(loss) and overflows < _MOST_OVERFLOWS):
            raise NonFinite(f"the loss is {loss:.4g} and the gradient norm {norm:.4g}")
        self.scaler.note_overflow()

    def _update(self, parameters: list[nn.Parameter], norm: Tensor, lr: float) -> None:
        if self._clip is not None:
            torch.nn.utils.clip_grads_with_norm_(parameters, self._clip, norm)
        for settings, factor in zip(self.optimizer.param_groups, self._lr_factors, strict=True):
            settings["lr"] = lr * factor
        self.optimizer.step()
        if parameters:
            self.scaler.note_clean_step()
        for hook in self._after_update:
            hook()
        self._gradients.zero()


class TrainStep(Step[GradientCache]):
    """Sums floats, in whatever order is fastest."""

    _gradients: NetworkGradients

    def __init__(
        self,
        objective: Objective,
        trace: Trace,
        compute: Compute,
        optimizer: Optimizer,
        config: GradientConfig,
        *,
        overlap: bool = True,
        after_update: Sequence[Callable[[], None]] = (),
    ) -> None:
        """Build it once the job has been joined.

        With `overlap`, gradients are sent during the last backward pass, and otherwise after it.
        """
        gradients = NetworkGradients(objective.network, as_float16=config.fp16_allreduce)
        super().__init__(objective, trace, compute, optimizer, config, gradients, after_update)
        self._overlap = overlap

    def _new_cache(self, key: Key) -> GradientCache:
        parts = self.objective, self._trace, self.compute, self.scaler, self._statistics
        return GradientCache(*parts, key)

    def _find_gradients(
        self,
        group: Group,
        batches: Prefetcher,
        cache: GradientCache,
        stats: BatchStats,
        watch: Stopwatch,
    ) -> Summed | None:
        self._gradients.expect_passes(len(cache.order) if self._overlap else sys.maxsize)
        with OutOfMemoryGuard() as memory:
            loss, logit_scale = cache.global_loss(group)
        if memory.ran_out:
            _give_up_the_loss(group, cache, batches)
            return None
        watch.lap("loss")
        second_pass = functools.partial(cache.second_pass, batches, stats.count)
        sample_term = self._unless_it_fails(second_pass, cache, batches)
        batches.send_ahead()
        watch.lap("encode")
        if self._trace.has_sample_term:
            own = (
                loss.new_zeros(1, dtype=self.compute.dtype)
                if sample_term is None
                else sample_term[None]
            )
            loss = loss + group.reduce(own, "step.sample_term")[0]
        parameters = self._gradients.sum(group, is_complete=sample_term is not None)
        watch.lap("allreduce")
        if parameters is None:
            return None
        norm = self._unscaled_norm(parameters)
        # The step's one wait for the device. Every worker reads the same numbers.
        numbers = torch.stack([x.reshape(()).to(norm) for x in (loss, norm, logit_scale)]).tolist()
        return Summed(parameters, norm, StepOutput(*numbers))


def _give_up_the_loss(group: Group, cache: GradientCache, batches: Prefetcher) -> None:
    """The other workers wait in one of its collectives, from which only a reset frees them."""
    if group.size > 1 and not is_elastic():
        raise torch.OutOfMemoryError("in the loss")
    cache.give_up(batches)
    if group.size > 1:
        raise HorovodInternalError("this worker ran out of memory in the loss")
