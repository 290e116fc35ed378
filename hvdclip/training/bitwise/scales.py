"""The power of two by which each tensor's gradients are multiplied before they become integers.

A tensor's bound is the sum, over a step's micro-batches, of its gradient's largest magnitude. No
sum of those gradients can exceed it. The scale has to be chosen before the bound is known, so it
comes from the bounds of earlier steps, and a step that it does not fit is redone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_HEADROOM_BITS = 3
_DECAY = 0.9
# A bound that leaves more of the integers' bits unused would be rounded too coarsely.
_MOST_UNUSED_BITS = 16
# Each rounding may add a half. This leaves room for 2²³ of them.
_FULLEST = 1 - 2.0**-9


class GradientScales:
    """A part of the committed state. A bound of 0 stands for none."""

    def __init__(self, names: Sequence[str], dtype: torch.dtype) -> None:
        self._names, self._bounds = list(names), np.zeros(len(names))
        self._bits = torch.finfo(dtype).bits - 1
        # The scale and its inverse must be normal numbers of that type.
        self._most = -int(np.log2(torch.finfo(dtype).tiny))

    def exponents(self, measured: np.ndarray | None = None) -> np.ndarray:
        """By tensor. `measured` are the step's own bounds, if an attempt has found them."""
        bounds = self._bounds if measured is None else measured
        exponents = self._bits - _HEADROOM_BITS - np.frexp(bounds)[1]
        # Without a bound, any gradient overflows, and is then measured.
        return np.where(bounds > 0, exponents.clip(-self._most, self._most), self._most)

    def fit(self, exponents: np.ndarray, bounds: np.ndarray) -> bool:
        """Whether gradients with these finite bounds neither overflow nor lose too many bits."""
        fullness = np.ldexp(bounds, exponents - self._bits)
        is_fine = (fullness >= 2.0**-_MOST_UNUSED_BITS) | (exponents == self._most) | (bounds == 0)
        return bool(np.all(is_fine & (fullness <= _FULLEST)))

    def remember(self, bounds: np.ndarray) -> None:
        """With each update. A tensor that had no gradient keeps its scale."""
        earlier = _DECAY * self._bounds
        # After so steep a fall, each of the next steps would have to be redone too.
        earlier[bounds < earlier * 2.0 ** (_HEADROOM_BITS + 1 - _MOST_UNUSED_BITS)] = 0
        self._bounds = np.where(bounds > 0, np.maximum(bounds, earlier), self._bounds)

    def state_dict(self) -> dict[str, Any]:
        # One string is far quicker for a commit to copy than hundreds.
        return {"names": "\n".join(self._names), "bounds": torch.from_numpy(self._bounds)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        bounds: Tensor = state["bounds"]
        by_name = dict(zip(state["names"].split("\n"), bounds.tolist(), strict=True))
        self._bounds = np.array([by_name[name] for name in self._names])
