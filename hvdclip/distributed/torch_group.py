"""`Group` on torch.distributed, for users' own loops."""

from __future__ import annotations

import datetime
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hvdclip.distributed import trees
from hvdclip.distributed.group import Group, Reduction
from hvdclip.distributed.timeouts import Stalled, collective_timeout

_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}


class TorchGroup(Group):
    def __init__(self, process_group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        self._group = process_group

    @property
    def rank(self) -> int:
        return dist.get_rank(self._group)

    @property
    def size(self) -> int:
        return dist.get_world_size(self._group)

    def gather(self, rows: Tensor, name: str) -> Tensor:
        # torch gathers equal shapes only, so the counts go first and the rows are padded.
        counts = [int(x) for x in self._gather_equal(torch.tensor([len(rows)]), name)]
        padded = rows.new_zeros((max(counts), *rows.shape[1:]))
        if padded.numel() == 0:
            return rows.new_zeros((sum(counts), *rows.shape[1:]))
        padded[: len(rows)] = rows.detach()
        parts = self._gather_equal(trees.as_bytes(padded), name)
        parts = [part.view(rows.dtype).view(padded.shape) for part in parts]
        return torch.cat([x[:n] for x, n in zip(parts, counts, strict=True)]).to(rows.device)

    def reduce(self, tensor: Tensor, name: str, op: Reduction = "sum") -> Tensor:
        result = self._sendable(tensor).clone()
        self._wait(dist.all_reduce(result, _OPS[op], self._group, async_op=True), name)
        return result.to(tensor.device)

    def broadcast(self, tensor: Tensor, root: int, name: str) -> Tensor:
        result = self._sendable(tensor).clone()
        self._wait(dist.broadcast(result, group=self._group, async_op=True, group_src=root), name)
        return result.to(tensor.device)

    def _gather_equal(self, tensor: Tensor, name: str) -> list[Tensor]:
        sent = self._sendable(tensor)
        parts = [torch.empty_like(sent) for _ in range(self.size)]
        self._wait(dist.all_gather(parts, sent, self._group, async_op=True), name)
        return parts

    def _sendable(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach().contiguous()
        return tensor.cuda() if self._is_nccl() and not tensor.is_cuda else tensor

    def _is_nccl(self) -> bool:
        return dist.get_backend(self._group) == "nccl"

    def _wait(self, work: Any, name: str) -> None:
        if self._is_nccl():  # A timed wait would block the host; NCCL has its own watchdog.
            work.wait()
            return
        start, limit = time.monotonic(), collective_timeout()
        try:
            work.wait(datetime.timedelta(seconds=limit))
        except RuntimeError:
            if time.monotonic() - start < limit:
                raise
            raise Stalled(name) from None
