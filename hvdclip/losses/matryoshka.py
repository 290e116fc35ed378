"""Matryoshka training: any loss on vectors, taken on their first values too."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdclip.errors import UserError
from hvdclip.losses.base import widened

_VECTORS = ("a", "b", "a_mlp", "b_mlp", "negatives")


def mean_over_widths(
    loss: Callable[[dict[str, Tensor]], Tensor], inputs: dict[str, Tensor], widths: Sequence[int]
) -> Tensor:
    """Of `loss` on the whole `inputs`, and on their vectors cut to each width and normalised.

    It makes the collectives of `loss`, so every worker must call it.
    """
    if not widths:
        return loss(inputs)
    if max(widths) >= (full := inputs["a"].shape[1]):
        raise UserError(
            f"--matryoshka-dims has {max(widths)}, but the model's vectors have {full} values, and "
            f"that width is always trained. Give only widths below {full}."
        )
    vectors = {name: widened(inputs[name]) for name in _VECTORS if name in inputs}
    prefixes = ({k: F.normalize(x[..., :n], dim=-1) for k, x in vectors.items()} for n in widths)
    return torch.stack([loss(inputs), *(loss(inputs | x) for x in prefixes)]).mean()
