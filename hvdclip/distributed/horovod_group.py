"""`Group` on Horovod, with the workarounds that its collectives need."""

from __future__ import annotations

import time
from collections.abc import Sequence

import horovod.torch as hvd
import torch
from torch import Tensor

from hvdclip.distributed import trees
from hvdclip.distributed.group import Group, Reduction
from hvdclip.distributed.patience import Stalled, collective_timeout

_OPS = {"sum": hvd.Sum, "max": hvd.Max, "min": hvd.Min}


def await_handle(handle: int, name: str) -> None:
    """Sleep until an operation has ended, well or badly.

    Horovod's own wait spins on a core that its background thread needs, is deaf to signals, and
    under Gloo never ends if a living worker skips the operation.
    """
    start, limit = time.monotonic(), collective_timeout()
    while not hvd.poll(handle):
        waited = time.monotonic() - start
        if waited > limit:
            raise Stalled(name)
        time.sleep(min(0.01, 0.0001 + waited / 50))


def _result(handle: int, name: str) -> Tensor:
    await_handle(handle, name)
    return hvd.synchronize(handle)


def _sendable(tensor: Tensor) -> Tensor:
    """Horovod refuses strided tensors, and GPU ones unless it was built for them."""
    tensor = tensor.detach().contiguous()
    return tensor if tensor.is_cuda and hvd.cuda_built() else tensor.cpu()


def _summable(tensor: Tensor) -> Tensor:
    return _sendable(tensor.float() if tensor.dtype == torch.bfloat16 else tensor)


def _unique(name: str, tensor: Tensor) -> str:
    # Unnamed operations share a counter with the gradient hooks, which not every worker runs.
    return f"hvdclip.{name}.{tensor.device.type}"


class HorovodGroup(Group):
    """Uses the asynchronous operations, which carry no autograd: Horovod's own backward passes
    for allgather and reducescatter are each off by a factor of the worker count."""

    @property
    def rank(self) -> int:
        return hvd.rank()

    @property
    def size(self) -> int:
        return hvd.size()

    def gather(self, rows: Tensor, name: str) -> Tensor:
        sent = _sendable(rows)
        if rows.dtype in (torch.bfloat16, torch.bool):
            sent = sent.view(torch.float16 if rows.dtype == torch.bfloat16 else torch.uint8)
        gathered = _result(hvd.allgather_async(sent, _unique(name, sent)), name)
        return gathered.view(rows.dtype).to(rows.device)

    def reduce(self, tensor: Tensor, name: str, op: Reduction = "sum") -> Tensor:
        if tensor.numel() == 0:
            return tensor.detach()
        sent = _summable(tensor)
        handle = hvd.allreduce_async(sent, name=_unique(f"{name}.{op}", sent), op=_OPS[op])
        return _result(handle, name).to(tensor.device, tensor.dtype)

    def broadcast(self, tensor: Tensor, root: int, name: str) -> Tensor:
        if tensor.numel() == 0:
            return tensor.detach()
        sent = _sendable(trees.as_bytes(tensor))
        received = _result(hvd.broadcast_async(sent, root, _unique(name, sent)), name)
        return received.view(tensor.dtype).view(tensor.shape).to(tensor.device)

    def reduce_scatter(self, rows: Tensor, counts: Sequence[int], name: str) -> Tensor:
        # Horovod's split is fixed: as even as can be, with the longer parts first.
        even, longer = divmod(len(rows), self.size)
        if even == 0 or list(counts) != [even + (r < longer) for r in range(self.size)]:
            return super().reduce_scatter(rows, counts, name)
        sent = _summable(rows)
        handle = hvd.reducescatter_async(sent, name=_unique(name, sent), op=hvd.Sum)
        return _result(handle, name).to(rows.device, rows.dtype)
