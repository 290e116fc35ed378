"""Every use of open_clip's private names. `tests/models/test_open_clip_private.py` tries each.

CoCa's `encode_image` and `encode_text` drop the tokens that its decoder attends to, and its
`forward` needs both sides at once and returns no tokens when it has them.
"""

from __future__ import annotations

from typing import Any

from open_clip import transformer
from torch import Tensor


def plain_text_layer_groups(clip: Any) -> list[Any]:
    """Every other tower has a public `layer_groups`, but a plain CLIP is its own text tower."""
    return transformer._text_layer_groups(clip)


def encode_image_with_tokens(coca: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, width] vectors, not normalised, and the [rows, queries, width] pooled tokens."""
    return coca._encode_image(images, normalize=False)


def encode_text_with_tokens(coca: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, width] vectors, not normalised, and the [rows, length, width] states."""
    return coca._encode_text(tokens, normalize=False)
