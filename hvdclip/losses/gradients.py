"""Joins a global loss to this worker's graph.

Whatever a gradient needs from other workers is fetched in the forward pass, while they are certain
to be there. Backward holds no collective, so a worker may delay it, repeat it or skip it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hvdclip.distributed.group import Group

# Each input of a loss with this worker's part of its true gradient.
Gradients = Sequence[tuple[Tensor | float | None, Tensor]]


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, value: Tensor, factor: float, gradients: list[Tensor], *inputs: Tensor
    ) -> Tensor:
        ctx.save_for_backward(
            *(g.reshape(x.shape).to(x.device) for g, x in zip(gradients, inputs, strict=True))
        )
        ctx.factor = factor
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd narrows each result to its input's type, so a loss scale gets in before that.
        upstream = upstream * ctx.factor
        return None, None, None, *(g * upstream.to(g.device) for g in ctx.saved_tensors)


class _Amplified(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream * ctx.factor, None


def attach(value: Tensor, gradients: Gradients, factor: float) -> Tensor:
    """`value`, whose backward gives each input `factor` times its gradient."""
    wanted = [(x, g) for x, g in gradients if isinstance(x, Tensor) and x.requires_grad]
    if gradients and not wanted:  # A worker without rows calls backward like the others.
        wanted = [(torch.zeros_like(value, requires_grad=True), value)]
    return _Known.apply(value, factor, [g for _, g in wanted], *(x for x, _ in wanted))


def amplified(x: Tensor, factor: float) -> Tensor:
    """`x`, whose gradient is multiplied by `factor` on its way back."""
    return x if factor == 1 or not x.requires_grad else _Amplified.apply(x, factor)


def global_mean(group: Group, part: Tensor, count: Tensor | float, name: str) -> Tensor:
    """The sum of all workers' `part` over the sum of their `count`, or 0 if that is 0."""
    sums = torch.zeros(2, dtype=torch.float64, device=part.device)
    sums[0], sums[1] = part.detach(), count
    total, counted = group.reduce(sums, f"{name}.mean")
    share = torch.where(counted > 0, 1 / counted, 0)
    gradients = [(part, share.to(part.dtype))]
    return attach((total * share).to(part.dtype), gradients, group.gradient_factor)


def gather_with_graph(
    group: Group, rows: Tensor, counts: Sequence[int], factor: float, name: str
) -> Tensor:
    """All workers' rows. The gradient of this worker's own goes back to it, times `factor`."""
    everyone = group.gather(rows, name)
    start = sum(counts[: group.rank])
    return torch.cat([everyone[:start], amplified(rows, factor), everyone[start + len(rows) :]])
