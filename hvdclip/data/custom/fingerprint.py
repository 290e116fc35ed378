"""Digests of a few items, by which workers and later jobs know that they have the same data."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from hvdclip.data.custom.dataset import CustomDataset
from hvdclip.data.sample import BadSample
from hvdclip.errors import UserError

_ITEMS = 8
_PLAIN = (torch.Tensor, np.ndarray, str, int, float)


def digest_items(dataset: CustomDataset) -> dict[str, str]:
    """By index. Bad samples are left out, so that mending one does not make it other data."""
    dataset.key, digests = (0, 0), {}
    for index in sorted({n * (len(dataset) - 1) // (_ITEMS - 1) for n in range(_ITEMS)}):
        with contextlib.suppress(BadSample):
            first, second = (repr(summarize(dataset.item(index), _project)) for _ in range(2))
            if first != second:
                raise UserError(
                    f"{dataset.name}[{index}] gave two different items for the same seed, epoch "
                    "and index. Keep no state in __getitem__, and draw from the global generators "
                    "of random, numpy.random or torch, not from one of your own."
                )
            digests[str(index)] = hashlib.sha256(first.encode()).hexdigest()[:16]
    return digests


def summarize(item: Any, describe: Callable[[Any], Any]) -> Any:
    """Plain data for an item or a batch, with what `describe` makes of each tensor or array."""
    if isinstance(item, Mapping):
        return sorted((str(key), summarize(x, describe)) for key, x in item.items())
    if isinstance(item, tuple | list):
        return [summarize(x, describe) for x in item]
    if isinstance(item, torch.Tensor):
        return describe(item)
    if isinstance(item, Image.Image):
        with contextlib.suppress(OSError):
            return describe(np.asarray(item))
    if isinstance(item, np.ndarray | np.number | float) and np.asarray(item).dtype.kind in "biuf":
        return describe(np.asarray(item))
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return [summarize(getattr(item, x.name), describe) for x in dataclasses.fields(item)]
    if attributes := getattr(item, "__dict__", None):  # Others may lead to the whole dataset.
        return summarize({k: x for k, x in attributes.items() if isinstance(x, _PLAIN)}, describe)
    return item if isinstance(item, str | bytes | int) else type(item).__name__


def _project(array: np.ndarray | torch.Tensor) -> tuple[tuple[int, ...], str]:
    """Three digits of a weighted sum, since processors round an augmentation differently."""
    if isinstance(array, torch.Tensor):
        array = array.detach().to_dense().cpu().to(torch.cdouble).real.numpy()
    values = np.nan_to_num(array.astype(np.float64).ravel(), posinf=0, neginf=0)
    return array.shape, f"{(values * np.cos(np.arange(len(values)))).sum():.2e}"
