"""Distributes a loss that was written for one process on the whole batch.

Every worker computes it on the gathered batch, and so holds the whole gradient of the temperature
and of the loss's own parameters, and that of its own rows. Each keeps 1/W of the former.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hvdclip.distributed.discovery import alone, resolve_group
from hvdclip.distributed.group import Group
from hvdclip.errors import UserError
from hvdclip.losses.base import INPUTS, Loss, LossSignature
from hvdclip.losses.gradients import amplified, gather_with_graph


class DenseLoss(Loss):
    """Lists and tensors with rows are gathered. Numbers, tensors without dimensions, parameters
    and arguments named `logit_*` are passed on, and must be the same on every worker."""

    def __init__(self, dense: Callable[..., Any], takes: LossSignature, group: Any = None) -> None:
        super().__init__(group)
        self.dense = dense
        self.takes = takes
        self._names = [parameter.name for parameter in _positional(dense)]

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        group = resolve_group(self.group)
        unnamed = [f"argument {at + 1}" for at in range(len(self._names), len(arguments))]
        named = dict(zip(self._names + unnamed, arguments, strict=False)) | keywords
        if group.size > 1:
            declared = dict(zip(named, self.takes.required + self.takes.optional, strict=False))
            declared = {name: declared.get(name, name) for name in list(named)[: len(arguments)]}
            rows = {k: x for k, x in named.items() if _has_rows(x, k, declared.get(k, k))}
            named |= _gather_all(group, rows)
        values = list(named.values())[: len(arguments)]
        with alone():
            loss = self.dense(*values, **{name: named[name] for name in keywords})
        factor = group.gradient_factor / group.size
        if isinstance(loss, Mapping):
            return {
                k: amplified(x, factor) if isinstance(x, Tensor) else x for k, x in loss.items()
            }
        return amplified(loss, factor)


def _has_rows(value: Any, *names: str) -> bool:
    if any(name.startswith("logit_") for name in names) or isinstance(value, nn.Parameter):
        return False
    return isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)


def _gather_all(group: Group, rows: dict[str, Any]) -> dict[str, Any]:
    told = {
        name: x if isinstance(x, list) else (len(x), x.new_empty((0, *x.shape[1:])))
        for name, x in sorted(rows.items())
    }
    everyone = group.gather_values(told, "DenseLoss.shares")
    forms = [
        {name: "list" if isinstance(x, list) else list(x[1].shape[1:]) for name, x in one.items()}
        for one in everyone
    ]
    if other := next((rank for rank, form in enumerate(forms) if form != forms[0]), None):
        raise UserError(
            f"the loss got rows shaped {forms[0]} on rank 0, but {forms[other]} on rank {other}. "
            "Pass the same arguments everywhere, with zero rows on a worker that has none."
        )
    gathered: dict[str, Any] = {}
    for name in told:
        parts = [one[name] for one in everyone]
        if isinstance(rows[name], list):
            gathered[name] = [item for part in parts for item in part]
            continue
        counts = [count for count, _ in parts]
        dtypes = [x.dtype for count, x in parts if count] or [parts[0][1].dtype]
        own = rows[name].to(functools.reduce(torch.promote_types, dtypes))
        gathered[name] = gather_with_graph(group, own, counts, group.size, f"DenseLoss.{name}")
    return gathered


def _positional(dense: Callable[..., Any]) -> list[inspect.Parameter]:
    signature = inspect.signature(dense.forward if isinstance(dense, nn.Module) else dense)
    found = signature.parameters.values()
    return [x for x in found if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]


def read_signature(dense: Callable[..., Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The required and the optional inputs of a loss that does not state them.

    Its first two arguments are the towers' features, and the others count by name. One that has a
    default other than None is the loss's own setting, and ends the list.
    """
    required, optional = ["a", "b"], []
    for parameter in _positional(dense)[2:]:
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        elif parameter.name in INPUTS and parameter.default is None:
            optional.append(parameter.name)
        else:
            break
    return tuple(required), tuple(optional)
