"""Joins a loss whose gradients are already known to the caller's graph.

Our losses compute their gradients in the forward pass, while all workers are certain to be there.
Backward then holds no collective, so a worker may delay it, repeat it or skip it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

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


def attach(value: Tensor, gradients: Gradients, factor: float) -> Tensor:
    """`value`, whose backward gives each input `factor` times its gradient."""
    wanted = [(x, g) for x, g in gradients if isinstance(x, Tensor) and x.requires_grad]
    if gradients and not wanted:  # A worker without rows calls backward like the others.
        wanted = [(torch.zeros_like(value, requires_grad=True), value)]
    return _Known.apply(value, factor, [g for _, g in wanted], *(x for x, _ in wanted))


def global_sum(part: Tensor, total: Tensor, factor: float) -> Tensor:
    """The number `total`, with `factor` times the graph of this worker's `part` of it."""
    return attach(total, [(part, torch.ones_like(part))], factor)
