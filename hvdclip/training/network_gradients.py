"""Sums a step's gradients over the workers: large embedding tables by rows, and the rest whole."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from hvdclip.distributed.group import Group
from hvdclip.distributed.horovod.optimizer import GradientSum
from hvdclip.distributed.sparse_allreduce import large_tables, sum_used_rows
from hvdclip.training.optimizer import trained_parameters


class NetworkGradients:
    def __init__(self, network: nn.Module, *, as_float16: bool) -> None:
        """Build it once the job has been joined."""
        trained, large = trained_parameters(network), set(large_tables(network))
        self._parameters = list(trained.values())
        self._tables = {name: x for name, x in trained.items() if x in large}
        self._table_visits = TableVisits(self._tables.values())
        self._sum = GradientSum(trained, left_out=self._tables.values(), as_float16=as_float16)

    def expect_passes(self, passes: int) -> None:
        """The gradients are sent during the last of them."""
        self._sum.expect_passes(passes)
        self._table_visits.seen.clear()

    def sum(self, group: Group, *, is_complete: bool) -> list[nn.Parameter] | None:
        """Every worker must call it. It returns the parameters that some worker's samples reached,
        or None if any worker's passes are not complete."""
        mine = {x for x in self._parameters if x.grad is not None}
        mine -= set(self._tables.values()) - self._table_visits.seen
        if (reached := self._sum.synchronize(group, mine, is_complete=is_complete)) is None:
            return None
        for name, table in self._tables.items():
            if table.grad is not None:
                sum_used_rows(group, table.grad, f"step.{name}")
        return [x for x in self._parameters if x in reached]

    def zero(self) -> None:
        """After an update."""
        # The C library would map so large a tensor anew in every step, a page fault at a time.
        kept = [(x, x.grad) for x in self._tables.values() if x.grad is not None]
        self.drop()
        for table, gradient in kept:
            table.grad = gradient.zero_()

    def drop(self) -> None:
        """Forget the gradients, and whatever a failed step has left in flight."""
        self._sum.drop()

    def remove_hooks(self) -> None:
        self._sum.remove_hooks()
        self._table_visits.remove_hooks()


class TableVisits:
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
