"""The collectives that everything else is written against."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from hvdclip.distributed import trees
from hvdclip.errors import JobStop, UserError

Reduction = Literal["sum", "max", "min"]
Value = TypeVar("Value")


class Group(ABC):
    """The workers of a job. Rank and size are read anew at each use, since a reset changes them.

    Every worker must call each collective, in the same order and with the same `name`. None of
    them is differentiable or changes its input, and each result is on the input's device.
    """

    def __init__(self, *, sums_gradients: bool = False) -> None:
        self.sums_gradients = sums_gradients

    @property
    @abstractmethod
    def rank(self) -> int: ...

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    def gradient_factor(self) -> int:
        """What a loss multiplies this worker's part of the true gradient by.

        It is the worker count in other people's loops, which average parameter gradients, and 1
        in our trainer, which sums them.
        """
        return 1 if self.sums_gradients else self.size

    @abstractmethod
    def gather(self, rows: Tensor, name: str) -> Tensor:
        """All workers' rows, in rank order. Each may bring any number, zero included."""

    @abstractmethod
    def reduce(self, tensor: Tensor, name: str, op: Reduction = "sum") -> Tensor:
        """The element-wise sum, maximum or minimum over workers."""

    @abstractmethod
    def broadcast(self, tensor: Tensor, root: int, name: str) -> Tensor:
        """The root's tensor. The others pass one of the same shape and type."""

    def sum_in_place(self, tensor: Tensor, name: str) -> None:
        """The one collective that changes its input, which must be contiguous."""
        if self.size > 1:
            tensor.copy_(self.reduce(tensor, name))

    def confirm(self, name: str) -> None:  # noqa: B027
        """Returns only if every worker's collectives so far have given their true results."""

    def reduce_scatter(self, rows: Tensor, counts: Sequence[int], name: str) -> Tensor:
        """This worker's rows of the sum over workers, worker r owning `counts[r]` of them."""
        start = sum(counts[: self.rank])
        return self.reduce(rows, name)[start : start + counts[self.rank]].clone()

    def send_receive(self, data: Tensor, to: int | None, name: str) -> Tensor:
        """Send a row of bytes to one worker, or to none. Returns what was sent to this one."""
        sent = self.gather_values((to, data), name)
        return torch.cat([data[:0], *(theirs for rank, theirs in sent if rank == self.rank)])

    def gather_integers(self, numbers: Sequence[int], name: str) -> list[list[int]]:
        """Each worker's int64 numbers, by rank. All must bring equally many."""
        return self.gather(torch.tensor([list(numbers)], dtype=torch.int64), name).tolist()

    def gather_values(self, value: Value, name: str) -> list[Value]:
        """Each worker's value, by rank: anything that `trees` takes. Tensors arrive on the CPU."""
        return trees.unpack_all(self.gather(trees.pack(value), name))

    def run_on_rank0(self, function: Callable[[], Value], name: str) -> Value:
        """Rank 0 alone calls `function`; all get its result, or raise its `JobStop`.

        For whatever depends on a clock or on the disk.
        """
        reply: dict[str, Any] = {}
        if self.rank == 0:
            try:
                reply = {"value": function()}
            except JobStop as stop:
                reply = {"stop": str(stop), "mistake": isinstance(stop, UserError)}
        reply = self.gather_values(reply, name)[0]
        if "stop" in reply:
            raise (UserError if reply["mistake"] else JobStop)(reply["stop"])
        return reply["value"]


class SingleProcess(Group):
    """This process alone, whatever job it is part of."""

    @property
    def rank(self) -> int:
        return 0

    @property
    def size(self) -> int:
        return 1

    def gather(self, rows: Tensor, name: str) -> Tensor:
        return rows.detach()

    def reduce(self, tensor: Tensor, name: str, op: Reduction = "sum") -> Tensor:
        return tensor.detach()

    def broadcast(self, tensor: Tensor, root: int, name: str) -> Tensor:
        return tensor.detach()

    def reduce_scatter(self, rows: Tensor, counts: Sequence[int], name: str) -> Tensor:
        return rows.detach()
