"""An optimiser whose gradients are summed over workers, with or without Horovod."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hvdclip.distributed.discovery import horovod_is_running
from hvdclip.errors import UserError


def sum_over_workers(
    optimizer: Optimizer,
    parameters: Mapping[str, nn.Parameter],
    *,
    left_out: Collection[nn.Parameter] = (),
    as_float16: bool = False,
) -> Optimizer:
    """The caller sums those `left_out`. Wrapping drops the optimiser's state, so load it later."""
    if not horovod_is_running():
        return optimizer
    import horovod.torch as hvd

    if any(parameter.is_cuda for parameter in parameters.values()) and not hvd.cuda_built():
        raise UserError(
            "this Horovod was built without CUDA. Run `hvdclip install-horovod --nccl`, "
            "or pass --device cpu."
        )
    # Averaging would need a factor of the worker count inside the towers. `groups=` would fuse
    # better, but it broadcasts in the constructor, where a joiner waits for ever.
    compression = hvd.Compression.fp16 if as_float16 else hvd.Compression.none
    for parameter in left_out:  # Horovod hooks whatever needs a gradient at this moment.
        parameter.requires_grad_(False)
    wrapped = hvd.DistributedOptimizer(optimizer, parameters.items(), compression, op=hvd.Sum)
    for parameter in left_out:
        parameter.requires_grad_(True)
    return wrapped


def _is_distributed(optimizer: Any) -> bool:
    return hasattr(optimizer, "skip_synchronize")


def expect_passes(optimizer: Any, passes: int) -> None:
    """Horovod sends each gradient as soon as its last backward pass of this step has made it."""
    if _is_distributed(optimizer):
        optimizer.set_backward_passes_per_step(max(1, passes))


def synchronize(optimizer: Any) -> None:
    """Wait for the summed gradients. Every worker must call it, even after no backward pass."""
    if _is_distributed(optimizer):
        from hvdclip.distributed.horovod_group import await_handle

        # Horovod would send the rest itself, but then spin without a time limit.
        for parameter in optimizer._requires_update:
            if optimizer._handles.get(parameter, [None])[0] is None:
                optimizer._handles[parameter] = optimizer._allreduce_grad_async(parameter)
        for handle, _ in optimizer._handles.values():
            await_handle(handle, "the sum of gradients")
        optimizer.synchronize()
    # One process must treat a parameter that this batch did not reach as Horovod does.
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)


def step_synchronized(optimizer: Any) -> None:
    with optimizer.skip_synchronize() if _is_distributed(optimizer) else contextlib.nullcontext():
        optimizer.step()


def drop_gradients(optimizer: Any) -> None:
    """Also after a failure, whose leftover handles and pass counts would break the next step."""
    if _is_distributed(optimizer):
        optimizer._handles.clear()
        optimizer._synchronized = False
        optimizer.set_backward_passes_per_step(optimizer.backward_passes_per_step)
    optimizer.zero_grad()
