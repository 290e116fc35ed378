"""Recognises a model again, under another name, on another device, or after an export.

Heads and embed folders store both values, so neither way of computing them may change.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from hvdclip.data.modalities.registry import find_modality
from hvdclip.distributed import trees
from hvdclip.models.base import Tower
from hvdclip.models.compute import Compute

_COORDINATES = 32
_RELATIVE_TOLERANCE = 0.05  # Far above what TF32 does, and below what another activation does.
_SIDE, _RATE = 96, 16_000


def parameter_digest(network: nn.Module) -> str:
    """It depends on neither the parameters' names nor their order, which an export may change."""
    each = (trees.as_bytes(x.detach().float()).cpu().numpy().data for x in network.parameters())
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(x).digest() for x in each))).hexdigest()


def trial_features(tower: Tower, compute: Compute) -> list[float]:
    """Of one fixed input. They show other preprocessing, activations or batch-norm statistics."""
    y, x, channel = np.mgrid[:_SIDE, :_SIDE, :3] / _SIDE
    time = np.arange(_RATE) / _RATE
    # It sweeps the whole band, since the logarithm of a silent band would be mere rounding.
    chirp = 0.1 * np.sin(np.pi * _RATE / 2 * time**2) + 0.01 * np.sin(1e8 * time**2)
    inputs = {
        "image": 0.5 + 0.4 * np.sin(9 * x * y + 14 * y + 200 * channel * x),
        "audio": (chirp, _RATE),
        "text": "Two red kites circle over a field.",
    }
    prepared = find_modality(tower.modality).apply(tower.transform(), inputs[tower.modality], None)
    with torch.no_grad():
        vector = tower.embed(compute.send(tower.collate([prepared])))[0, :_COORDINATES]
    return [round(value, 6) for value in vector.nan_to_num().tolist()]


def trials_differ(a: Sequence[float], b: Sequence[float]) -> bool:
    return len(a) != len(b) or math.dist(a, b) > _RELATIVE_TOLERANCE * math.hypot(*a) + 1e-4
