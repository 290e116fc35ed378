"""Sums gradients over the workers, through Horovod's `DistributedOptimizer`."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Collection, Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hvdclip.distributed.group import Group
from hvdclip.distributed.horovod import internals
from hvdclip.distributed.horovod.gpu_sharing import sharing_transport
from hvdclip.distributed.horovod.loading import horovod_is_running
from hvdclip.errors import UserError


class GradientSum:
    """Sums the parameters' gradients over the workers, while the backward pass still runs.

    Horovod rebuilds an optimiser that it wraps from its groups alone, which a user's own need not
    survive. So it wraps a stand-in that never steps.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        *,
        left_out: Collection[nn.Parameter] = (),
        as_float16: bool = False,
    ) -> None:
        """Build it once the job has been joined. The caller sums those `left_out`."""
        self._parameters = list(parameters.values())
        self._horovod = _hook(parameters, left_out, as_float16) if horovod_is_running() else None

    def expect_passes(self, passes: int) -> None:
        """Horovod sends each gradient as soon as the step's last backward pass has made it."""
        if self._horovod is not None:
            self._horovod.set_backward_passes_per_step(max(1, passes))

    def synchronize(
        self, group: Group, reached: Container[Tensor], *, is_complete: bool
    ) -> set[Tensor] | None:
        """Wait for the summed gradients. Every worker must call it, even after no backward pass.

        `reached` holds the parameters that this worker's passes gave a gradient. It returns those
        that any worker's did. The others are not sent and keep no gradient, as in one process,
        where Horovod would give them zeros and so weight decay and momentum.

        If any worker's passes are not complete, all get None, and nothing is left in flight.
        """
        parameters, horovod = self._parameters, self._horovod
        hooked = set() if horovod is None else internals.hooked_parameters(horovod)
        flags = [*(x in reached for x in parameters), not is_complete]
        if group.size > 1:
            # These travel while the workers compare, so that an ordinary step waits no longer.
            internals.send_unsent(horovod, (x for x in parameters if x in hooked and x in reached))
            flags = group.reduce(torch.tensor(flags, dtype=torch.int32), "reached", "max").tolist()
        anywhere: set[Tensor] = set(itertools.compress(parameters, flags))
        for parameter in parameters:
            if parameter not in anywhere:
                parameter.grad = None
            elif parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        if horovod is not None:
            with internals.sending_only(horovod, anywhere):
                horovod.synchronize()
        return None if flags[-1] else anywhere

    def drop(self) -> None:
        """Forget the gradients, and whatever a failed step has left in flight."""
        if self._horovod is not None:
            drop_gradients(self._horovod)
        else:
            for parameter in self._parameters:
                parameter.grad = None

    def remove_hooks(self) -> None:
        """From now on a backward pass sends nothing."""
        if self._horovod is not None:
            # A graph that is still alive keeps its hooks, which then count down for ever.
            self._horovod.set_backward_passes_per_step(sys.maxsize)
            internals.release_hooks(self._horovod)


def _hook(
    parameters: Mapping[str, nn.Parameter], left_out: Collection[nn.Parameter], as_float16: bool
) -> Any:
    import horovod.torch as hvd

    compression = hvd.Compression.fp16 if as_float16 else hvd.Compression.none
    if sharing_transport() == "gloo":
        compression = _ThroughHost(compression)
    elif any(parameter.is_cuda for parameter in parameters.values()) and not hvd.cuda_built():
        raise UserError(
            "this Horovod was built without CUDA. Run `hvdclip install-horovod --nccl`, "
            "or pass --device cpu."
        )
    # Averaging would need a factor of the worker count inside the towers. `groups=` would fuse
    # better, but it broadcasts in the constructor, where a joiner waits for ever.
    stand_in = torch.optim.SGD(parameters.values())
    for parameter in left_out:  # Horovod hooks whatever needs a gradient at this moment.
        parameter.requires_grad_(False)
    wrapped = hvd.DistributedOptimizer(stand_in, parameters.items(), compression, op=hvd.Sum)
    for parameter in left_out:
        parameter.requires_grad_(True)
    guard_sums(wrapped)
    return wrapped


class _ThroughHost:
    """A Horovod compression that hands Gloo a copy of each gradient on the CPU."""

    def __init__(self, compression: Any) -> None:
        self._compression = compression

    def compress(self, gradient: Tensor) -> tuple[Tensor, Any]:
        compressed, context = self._compression.compress(gradient)
        return compressed.cpu(), (gradient.device, context)

    def decompress(self, summed: Tensor, context: Any) -> Tensor:
        return self._compression.decompress(summed.to(context[0]), context[1])


def guard_sums(optimizer: Any) -> None:
    """From now on its `synchronize`, which its `step` calls too, waits no longer than our own
    collectives do, and returns only once all workers are known to hold the true sums."""
    if not hasattr(optimizer, "process_set") or "synchronize" in vars(optimizer):
        return
    import horovod.torch as hvd

    from hvdclip.distributed.horovod import group

    if optimizer.process_set is not hvd.global_process_set:
        return
    unguarded = optimizer.synchronize

    def guarded() -> None:
        if not internals.sends_in_groups(optimizer):
            internals.send_unsent(optimizer, internals.hooked_parameters(optimizer))
            for handle in internals.handles_in_flight(optimizer):
                group.await_handle(handle, "the sum of gradients")
        unguarded()
        group.confirm("gradients")

    optimizer.synchronize = guarded


def _is_distributed(optimizer: Any) -> bool:
    return hasattr(optimizer, "skip_synchronize")


def drop_gradients(optimizer: Any) -> None:
    """Also after a failure, whose leftover handles and pass counts would break the next step."""
    if _is_distributed(optimizer):
        internals.forget_step(optimizer)
        optimizer.set_backward_passes_per_step(optimizer.backward_passes_per_step)
    optimizer.zero_grad()
