"""Matryoshka's shorter vectors."""

from __future__ import annotations

from torch import Tensor

from hvdclip.errors import UserError
from hvdclip.models.base import unit_vectors


def narrowed(vectors: Tensor, width: int | None) -> Tensor:
    """The first `width` values of each vector, normalised again. None leaves them whole."""
    if width is None:
        return vectors
    if width > vectors.shape[-1]:
        raise UserError(
            f"--matryoshka-dims has {width}, but the model's vectors have {vectors.shape[-1]} "
            "values. Give smaller widths."
        )
    return unit_vectors(vectors[..., :width])
