"""Layers that accumulate their gradients in their own way.

`linear` and `embedding` add straight into a weight's gradient, where it has one already. Autograd
would make a second tensor of the weight's size for each further micro-batch, and then add the two.
It still visits the weight afterwards, so Horovod's hook counts the pass as usual.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear` for [n, d] rows. A convolution's `weight` is read as a matrix."""
    # Under autocast a product is in another type than the gradient that it would be added to.
    if torch.is_autocast_enabled(rows.device.type) or not _accumulates(weight):
        return functional.linear(rows, weight.flatten(1), bias)
    return _Linear.apply(rows, weight, bias)


def embedding(ids: Tensor, table: nn.Embedding) -> Tensor:
    """`table(ids)` for [n] ids."""
    if table.padding_idx is not None or not _accumulates(table.weight):
        return table(ids)
    return _Embedding.apply(ids, table.weight)


def repeat_rows(rows: Tensor, index: Tensor) -> Tensor:
    """`rows.index_select(0, index)`, with each row's gradient summed in at least float32.

    Every caption's gradient is added into the one start token that they share. In bfloat16 that
    sum stops growing after a few hundred.
    """
    if torch.compiler.is_compiling():  # The casts then cost nothing.
        wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
        return wide.index_select(0, index).to(rows.dtype)
    return _RepeatRows.apply(rows, index)


def _accumulates(weight: Tensor) -> bool:
    """A compiled backward pass cannot look for a gradient that is there."""
    return torch.is_grad_enabled() and weight.requires_grad and not torch.compiler.is_compiling()


class _RepeatRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = rows.shape
        return rows.index_select(0, index)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (index,) = ctx.saved_tensors
        wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        return wide.new_zeros(ctx.shape).index_add_(0, index, wide).to(gradient.dtype), None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.weight = weight  # Gradient checkpointing would hand a saved one back without `.grad`.
        return functional.linear(rows, weight.flatten(1), bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grads: Tensor) -> tuple[Tensor | None, ...]:
        (rows,), weight = ctx.saved_tensors, ctx.weight
        of_rows = output_grads @ weight.flatten(1) if ctx.needs_input_grad[0] else None
        of_bias = output_grads.sum(0) if ctx.needs_input_grad[2] else None
        if weight.grad is None:
            return of_rows, (output_grads.T @ rows).view_as(weight), of_bias
        weight.grad.view(len(weight), -1).addmm_(output_grads.T, rows)
        return of_rows, None, of_bias


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight = weight
        return functional.embedding(ids, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grads: Tensor) -> tuple[None, Tensor | None]:
        (ids,), weight = ctx.saved_tensors, ctx.weight
        if weight.grad is None:
            return None, torch.zeros_like(weight).index_add_(0, ids, output_grads)
        weight.grad.index_add_(0, ids, output_grads)
        return None, None
