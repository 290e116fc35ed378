"""Sums gradients as integers, whose sum is the same in any order.

A term of the sum is what one backward pass gives. Each of its tensors is scaled, rounded and added
as soon as autograd has made it, while it is still in the cache, and is then freed. The integers
have the size of the floats that they replace, and the sum is turned back in the same memory.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from hvdclip.distributed.group import Group
from hvdclip.distributed.sparse_allreduce import large_tables, nonzero_rows
from hvdclip.elastic.replicas import checksum
from hvdclip.models.compute import Compute
from hvdclip.training.network_gradients import TableVisits
from hvdclip.training.optimizer import trained_parameters

# Of numbers that are rounded at once. A CPU wants them in its cache, and a GPU wants few launches.
_CHUNK = {"cpu": 1 << 18, "cuda": 1 << 24}
_MESSAGE = 1 << 28  # MPI counts in 32 bits.
_ALIGNMENT = 16
NOT_REACHED = -1.0


@dataclass
class Term:
    is_added: bool
    checksum: int | None
    """Of its integers, if that was asked for."""
    tensors: list[int] = field(default_factory=list)
    extremes: list[Tensor] = field(default_factory=list)
    """The lowest and the highest value of each of `tensors`, still on the device."""


class IntegerSum:
    """In each attempt at a step: `begin`, any number of `term`s, and `sum`."""

    def __init__(self, network: nn.Module, compute: Compute) -> None:
        trained, large = trained_parameters(network), set(large_tables(network))
        self.names, self._parameters = list(trained), list(trained.values())
        self._float = compute.dtype
        integer = torch.int64 if compute.dtype == torch.float64 else torch.int32
        zeros = functools.partial(torch.zeros, dtype=integer, device=compute.device)
        numbered = list(enumerate(self._parameters))
        sizes = {i: _as_real(x).numel() for i, x in numbered if x not in large}
        starts = [0, *itertools.accumulate(x + -x % _ALIGNMENT for x in sizes.values())]
        self._flat = zeros(starts[-1])
        self._sums = {i: self._flat[at:][: sizes[i]] for i, at in zip(sizes, starts, strict=False)}
        self._tables = {i: _Table(x, zeros(x.shape)) for i, x in numbered if x in large}
        self._scratch = zeros(min(_CHUNK[compute.device.type], max(sizes.values(), default=1)))
        self._visits = TableVisits(x.weight for x in self._tables.values())
        self._hooks = [
            self._parameters[i].register_post_accumulate_grad_hook(functools.partial(self._take, i))
            for i in sizes
        ]
        self._term: Term | None = None
        self._scales: list[float] = []
        self._has_begun: set[int] = set()

    def begin(self, exponents: np.ndarray) -> None:
        self._scales = np.ldexp(1.0, exponents).tolist()
        self._has_begun.clear()
        for table in self._tables.values():
            table.weight.grad = table.gradient

    @contextlib.contextmanager
    def term(self, *, is_added: bool = True, is_checked: bool = False) -> Iterator[Term]:
        """Takes the gradients of the backward pass within the block."""
        self._term = term = Term(is_added, 0 if is_checked else None)
        self._visits.seen.clear()
        try:
            yield term
            for number in self._sums:  # A hook is lost if torch swaps the tensor as it loads.
                self._take(number, self._parameters[number])
            for number, table in self._tables.items():
                if table.weight in self._visits.seen:
                    self._take_rows(number, table, term)
        finally:
            self._term = None

    def peaks(self, terms: Sequence[Term]) -> np.ndarray:
        """[terms, tensors]: the largest magnitudes, or `NOT_REACHED`. It waits for the device."""
        peaks = np.full((len(terms), len(self.names)), NOT_REACHED)
        if extremes := [x for term in terms for x in term.extremes]:
            found = torch.stack(extremes).abs().view(-1, 2).amax(1).double().cpu().numpy()
            rows = [row for row, term in enumerate(terms) for _ in term.tensors]
            places = rows, [number for term in terms for number in term.tensors]
            peaks[places] = 0
            np.add.at(peaks, places, found)  # Reentrant checkpoints reach a tensor several times.
        return peaks

    def sum(self, group: Group, reached: np.ndarray) -> tuple[list[nn.Parameter], str]:
        """Leaves the sum over all workers in `.grad` of the tensors that any of them has `reached`.

        Returns those, and a digest of the sum. Every worker must call it.
        """
        for number in self._sums.keys() - self._has_begun:
            self._sums[number].zero_()
        for number, message in enumerate(self._flat.split(_MESSAGE)):
            group.sum_in_place(message, f"step.integers.{number}")
        numbers = np.flatnonzero(reached).tolist()
        integers = {"scales": torch.tensor(self._scales, dtype=torch.float64)[numbers]}
        for number, table in self._tables.items():
            table.weight.grad = table.gradient if reached[number] else None
            if reached[number]:
                rows, sums = table.sum(group, f"step.{self.names[number]}")
                table.gradient.index_copy_(0, rows, sums.to(self._float) / self._scales[number])
                integers |= {f"{number}.rows": rows, f"{number}.sums": sums}
        digest = checksum(integers | {"flat": self._flat})
        for number in (x for x in numbers if x in self._sums):
            sums, parameter = self._sums[number], self._parameters[number]
            floats = sums.view(self._float).copy_(sums).mul_(1 / self._scales[number])
            parameter.grad = _shaped_as(floats, parameter)
        return [self._parameters[number] for number in numbers], f"{digest % 2**64:016x}"

    def zero(self) -> None:
        """After an update."""
        for parameter in self._parameters:
            parameter.grad = None
        for table in self._tables.values():
            table.gradient.zero_()

    def drop(self) -> None:
        """After an attempt that failed."""
        self.zero()
        self._flat.zero_()
        for table in self._tables.values():
            table.sums.zero_()
            table.used.zero_()

    def remove_hooks(self) -> None:
        self.zero()
        self._visits.remove_hooks()
        for hook in self._hooks:
            hook.remove()

    def _take(self, number: int, parameter: Tensor) -> None:
        """The gradient is only read, since autograd may have given its memory to another too."""
        if (term := self._term) is None or parameter.grad is None:
            return
        gradient, parameter.grad = _as_real(parameter.grad.to_dense()).reshape(-1), None
        self._measure(number, gradient, term)
        size, scratch = len(self._scratch), self._scratch
        pieces = zip(gradient.split(size), self._sums[number].split(size), strict=True)
        for piece, sums in pieces:
            integers = self._round(number, piece, scratch[: len(piece)], term)
            if term.is_added:
                (sums.add_ if number in self._has_begun else sums.copy_)(integers)
        if term.is_added:
            self._has_begun.add(number)

    def _take_rows(self, number: int, table: _Table, term: Term) -> None:
        rows = nonzero_rows(table.gradient).nonzero().flatten()
        gradient = table.gradient.index_select(0, rows)
        table.gradient.index_fill_(0, rows, 0)
        self._measure(number, gradient, term)
        integers = self._round(number, gradient, gradient.view(table.sums.dtype), term)
        if term.is_added:
            table.sums.index_add_(0, rows, integers)
            table.used.index_fill_(0, rows, 1)

    def _measure(self, number: int, gradient: Tensor, term: Term) -> None:
        values = gradient if gradient.numel() else gradient.new_zeros(1)
        term.tensors.append(number)
        term.extremes += [values.amin().to(self._float), values.amax().to(self._float)]

    def _round(self, number: int, gradient: Tensor, out: Tensor, term: Term) -> Tensor:
        floats = torch.mul(gradient, self._scales[number], out=out.view(self._float))
        out.copy_(floats.round_())
        if term.checksum is not None:
            term.checksum += checksum({str(number): out})
        return out


class _Table:
    """A large embedding table, of which only the rows that are used are added and sent."""

    def __init__(self, weight: Tensor, sums: Tensor) -> None:
        self.weight, self.sums = weight, sums
        self.gradient = torch.zeros_like(weight)
        """Backward passes add to it, and it is zero between them."""
        self.used = torch.zeros(len(weight), dtype=torch.int32)

    def sum(self, group: Group, name: str) -> tuple[Tensor, Tensor]:
        """The rows that any worker has used, and their sums. Every worker must call it."""
        rows = group.reduce(self.used, f"{name}.used", "max").nonzero().flatten()
        sums = self.sums.index_select(0, rows)
        group.sum_in_place(sums, f"{name}.rows")
        self.sums.index_fill_(0, rows, 0)
        self.used.zero_()
        return rows, sums


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _shaped_as(floats: Tensor, parameter: Tensor) -> Tensor:
    if parameter.is_complex():
        floats = torch.view_as_complex(floats.view(-1, 2)).to(parameter.dtype)
    return floats.view(parameter.shape)
