"""`Group` on Horovod, with the workarounds that its collectives need."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import horovod.torch as hvd
import torch
from horovod.common.exceptions import HorovodInternalError
from torch import Tensor

from hvdclip.clock import AwakeClock
from hvdclip.distributed import trees
from hvdclip.distributed.group import Group, Reduction
from hvdclip.distributed.horovod.connections import connections
from hvdclip.distributed.horovod.gpu_sharing import sharing_transport
from hvdclip.distributed.timeouts import Stalled, collective_timeout

_OPS = {"sum": hvd.Sum, "max": hvd.Max, "min": hvd.Min}


def await_handle(handle: int, name: str) -> None:
    """Sleep until an operation has ended, well or badly.

    Horovod's own wait spins on a core that its background thread needs, is deaf to signals, and
    under Gloo never ends if a living worker skips the operation. Nor does it end if a peer dies
    while NCCL blocks that thread.
    """
    clock, limit = AwakeClock(), collective_timeout()
    next_look, was_broken = 1.0, False
    while not hvd.poll(handle):
        waited = clock()
        if waited > limit:
            raise Stalled(name)
        if waited > next_look:
            # Only at the second look: a peer may have finished this operation, and then the job.
            if was_broken:
                raise HorovodInternalError(f"lost a worker while waiting in {name!r}")
            next_look, was_broken = waited + 1, connections.are_broken()
        time.sleep(min(0.01, 0.0001 + waited / 50))


def confirm(name: str) -> None:
    """Returns only if every worker's collectives so far have given their true results.

    When a worker dies, each survivor's Horovod aborts NCCL. An operation cut short by that can
    succeed with unreduced data, there and on the workers that read from it. But that Horovod has
    then stopped, so it takes no part in this collective on the CPU, which fails everywhere.
    """
    if hvd.size() > 1:
        handle = hvd.allreduce_async_(torch.zeros(1), name=f"hvdclip.confirm.{name}", op=hvd.Sum)
        await_handle(handle, f"the confirmation of {name}")
        hvd.synchronize(handle)


def sends_from_gpus() -> bool:
    """Otherwise tensors go through the host's memory."""
    return hvd.cuda_built() and sharing_transport() != "gloo"


def _sendable(tensor: Tensor) -> Tensor:
    """Horovod refuses strided tensors, and GPU ones unless it was built for them."""
    tensor = tensor.detach().contiguous()
    return tensor if tensor.is_cuda and sends_from_gpus() else tensor.cpu()


def _summable(tensor: Tensor) -> Tensor:
    return _sendable(tensor.float() if tensor.dtype == torch.bfloat16 else tensor)


def _unique(name: str, tensor: Tensor) -> str:
    # Unnamed operations share a counter with the gradient hooks, which not every worker runs.
    return f"hvdclip.{name}.{tensor.device.type}"


class HorovodGroup(Group):
    """Uses the asynchronous operations, which carry no autograd: Horovod's own backward passes
    for allgather and reducescatter are each off by a factor of the worker count.

    One that `confirms` does so after each collective on a GPU, for callers that keep the result.
    """

    def __init__(self, *, confirms: bool = False) -> None:
        super().__init__()
        self._confirms = confirms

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
        gathered = self._result(hvd.allgather_async(sent, _unique(name, sent)), name, rows)
        return gathered.view(rows.dtype).to(rows.device)

    def reduce(self, tensor: Tensor, name: str, op: Reduction = "sum") -> Tensor:
        if tensor.numel() == 0:
            return tensor.detach()
        sent = _summable(tensor)
        handle = hvd.allreduce_async(sent, name=_unique(f"{name}.{op}", sent), op=_OPS[op])
        return self._result(handle, name, tensor).to(tensor.device, tensor.dtype)

    def sum_in_place(self, tensor: Tensor, name: str) -> None:
        if tensor.numel() == 0 or (tensor.is_cuda and not sends_from_gpus()):
            return super().sum_in_place(tensor, name)
        handle = hvd.allreduce_async_(tensor, name=_unique(name, tensor), op=hvd.Sum)
        self._result(handle, name, tensor)

    def confirm(self, name: str) -> None:
        confirm(name)

    def reduce_together(self, tensors: Sequence[Tensor], name: str) -> list[Tensor]:
        """The sums of several tensors on one device, in one message."""
        sent = [_summable(x) for x in tensors]
        handle = hvd.grouped_allreduce_async(sent, name=_unique(name, sent[0]), op=hvd.Sum)
        sums = self._result(handle, name, tensors[0])
        return [x.to(like.device, like.dtype) for x, like in zip(sums, tensors, strict=True)]

    def broadcast(self, tensor: Tensor, root: int, name: str) -> Tensor:
        if tensor.numel() == 0:
            return tensor.detach()
        sent = _sendable(trees.as_bytes(tensor))
        received = self._result(hvd.broadcast_async(sent, root, _unique(name, sent)), name, tensor)
        return received.view(tensor.dtype).view(tensor.shape).to(tensor.device)

    def reduce_scatter(self, rows: Tensor, counts: Sequence[int], name: str) -> Tensor:
        # Horovod's split is fixed: as even as can be, with the longer parts first.
        even, longer = divmod(len(rows), self.size)
        if even == 0 or list(counts) != [even + (r < longer) for r in range(self.size)]:
            return super().reduce_scatter(rows, counts, name)
        sent = _summable(rows)
        handle = hvd.reducescatter_async(sent, name=_unique(name, sent), op=hvd.Sum)
        return self._result(handle, name, rows).to(rows.device, rows.dtype)

    def send_receive(self, data: Tensor, to: int | None, name: str) -> Tensor:
        splits = torch.tensor([len(data) * (x == to) for x in range(self.size)], dtype=torch.int32)
        sent = data[: int(splits.sum())]
        return self._result(hvd.alltoall_async(sent, splits, _unique(name, sent)), name, data)[0]

    def _result(self, handle: int, name: str, given: Tensor) -> Any:
        await_handle(handle, name)
        result = hvd.synchronize(handle)
        if self._confirms and given.is_cuda:
            confirm(name)
        return result
