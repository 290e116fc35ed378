"""The first collective of a loss: workers tell each other what they were called with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hvdclip.distributed.group import Group
from hvdclip.errors import UserError


@dataclass(frozen=True)
class Shares:
    """How the global batch is spread over the workers at this call."""

    group: Group
    counts: list[int]
    # By rank, whatever else the loss had the workers say.
    extras: list[list[int]]
    dtype: torch.dtype
    # True if any worker records a graph: the others' rows are negatives in its gradient.
    wants_gradients: bool

    @property
    def total(self) -> int:
        return sum(self.counts)

    @property
    def own(self) -> slice:
        start = sum(self.counts[: self.group.rank])
        return slice(start, start + self.counts[self.group.rank])

    def working(self, tensor: Tensor) -> Tensor:
        """`tensor` without its graph, in the type that the loss is computed in."""
        return tensor.detach().to(self.dtype)

    def scalar(self, number: Tensor | float, device: torch.device) -> Tensor:
        if isinstance(number, Tensor):
            return self.working(number).reshape(()).to(device)
        return torch.full((), number, dtype=self.dtype, device=device)


def agree(
    group: Group,
    name: str,
    a: Tensor,
    b: Tensor,
    *,
    others: Sequence[Tensor | float | None] = (),
    extras: Sequence[int] = (),
    mistake: str | None = None,
) -> Shares:
    """Check this worker's pairs `a`, `b` [n, d] against everyone's. Every worker must call it.

    One worker's `mistake` is raised on all of them, so that none is left waiting.
    """
    if a.ndim != 2 or a.shape != b.shape:
        mistake = (
            f"its two inputs have shapes {list(a.shape)} and {list(b.shape)}. Both must be "
            "[rows, width], and [0, width] on a worker without rows."
        )
    tensors = [x for x in (a, b, *others) if isinstance(x, Tensor)]
    report = [
        mistake is not None,
        *((0, 0) if mistake else a.shape),
        torch.float64 in (a.dtype, b.dtype),
        torch.is_grad_enabled() and any(x.requires_grad for x in tensors),
    ]
    reports = group.gather_integers([*report, *extras], f"{name}.shares")
    mistaken, counts, widths, doubles, graphs, *_ = map(list, zip(*reports, strict=True))
    if any(mistaken):
        raise_together(group, name, mistake)
    if len(set(widths)) > 1:
        raise UserError(f"{name}: the workers' features have widths {widths}. Make them equal.")
    if not any(counts):
        raise UserError(f"{name}: no worker has any rows. Skip the step when a batch is empty.")
    dtype = torch.float64 if any(doubles) else torch.float32
    return Shares(group, counts, [x[len(report) :] for x in reports], dtype, any(graphs))


def raise_together(group: Group, name: str, mistake: str | None) -> None:
    """Raise the first worker's mistake on all of them, if any has one. All must call it."""
    for rank, text in enumerate(group.gather_values(mistake, f"{name}.mistake")):
        if text is not None:
            raise UserError(f"{name}{f' on rank {rank}' if group.size > 1 else ''}: {text}")


def scalar_mistake(**numbers: Tensor | float | None) -> str | None:
    for name, number in numbers.items():
        if number is None:
            return f"{name} is missing. Pass it as a number or a tensor of one element."
        if isinstance(number, Tensor) and number.numel() != 1:
            return f"{name} has shape {list(number.shape)}. Pass a single number."
    return None
