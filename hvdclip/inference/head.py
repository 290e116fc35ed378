"""`hvdclip.load_head`: a fitted probe, for use from Python."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdclip.config.inference import RecordedModel
from hvdclip.config.keywords import read_keywords
from hvdclip.config.model import EncoderConfig
from hvdclip.config.parsing import build
from hvdclip.errors import UserError
from hvdclip.inference.rebuilding import first_tower
from hvdclip.inference.saved_head import SavedHead
from hvdclip.models.inference import FirstTower


def load_head(
    path: str | os.PathLike[str],
    *,
    device: str | torch.device = "auto",
    batch_size: int = 64,
    **model_flags: Any,
) -> Head:
    """Open a probe's result file, or its `.head.safetensors`.

    The head knows its model. `model_flags`, such as `model=` for one that has been moved and
    `trust_remote_code=`, are those of `hvdclip predict`.
    """
    given = build(RecordedModel, read_keywords(RecordedModel, model_flags))
    flags = read_keywords(EncoderConfig, {"device": str(device), "batch_size": batch_size})
    return Head(SavedHead.read(Path(path).expanduser()), given, build(EncoderConfig, flags))


class Head:
    """Each method takes one input or a list, as `load_model`'s do, or else their `features`."""

    def __init__(self, saved: SavedHead, given: RecordedModel, settings: EncoderConfig) -> None:
        self._saved, self._given, self._settings = saved, given, settings

    @property
    def classes(self) -> list[str]:
        return list(self._saved.metadata.classes)

    def predict(
        self, inputs: Any = None, *, features: Any = None, sample_rate: int | None = None
    ) -> Any:
        """The name of each input's class or, for a multi-label head, a list of names."""
        vectors = self._features(inputs, features, sample_rate)
        chosen = self._saved.choose(torch.atleast_2d(vectors)) if vectors.numel() else []
        names: list[Any] = [[name for name, _ in row] for row in chosen]
        names = names if self._saved.metadata.multi_label else [row[0] for row in names]
        return names[0] if vectors.ndim == 1 and names else names

    def scores(
        self, inputs: Any = None, *, features: Any = None, sample_rate: int | None = None
    ) -> Tensor:
        """From 0 to 1, in the order of `classes`: [classes] for one input, else [n, classes]."""
        vectors = self._features(inputs, features, sample_rate)
        if not vectors.numel():
            return torch.empty(0, len(self.classes))
        scores = self._saved.scores(torch.atleast_2d(vectors))
        return scores[0] if vectors.ndim == 1 else scores

    @functools.cached_property
    def _tower(self) -> FirstTower:
        encoder = self._saved.build_encoder(self._given, self._settings)
        assert self._saved.metadata.provenance is not None
        return first_tower(encoder, self._saved.metadata.provenance)

    def _features(self, inputs: Any, features: Any, sample_rate: int | None) -> Tensor:
        if (inputs is None) == (features is None):
            raise UserError("give either the inputs, or features=.")
        if inputs is not None:
            features = self._tower.encode(inputs, sample_rate)
        vectors = torch.as_tensor(features).detach()
        if not vectors.isfinite().all():
            raise UserError("some features are not finite. Check the inputs and the model.")
        return vectors
