"""`hvdclip.load_model`: any model, for use from Python."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hvdclip.config.model import ComputeConfig, ModelConfig
from hvdclip.data.modalities.audio import as_waveform
from hvdclip.data.modalities.image import as_image
from hvdclip.data.modalities.registry import find_modality
from hvdclip.data.modalities.text import as_string
from hvdclip.data.sample import BadSample, check_file_size
from hvdclip.errors import UserError
from hvdclip.models.base import Tower, TwoTowerModel
from hvdclip.models.compute import Compute
from hvdclip.models.registry import build_model

_FILES = (str, bytes, os.PathLike)


def load_model(
    path: str | os.PathLike[str],
    *,
    pretrained: str | os.PathLike[str] | None = None,
    device: str | torch.device = "auto",
    batch_size: int = 64,
    trust_remote_code: bool = False,
    fast_path: bool = True,
) -> Model:
    """Open a run, a checkpoint, an export, or anything else that `--model` takes."""
    if batch_size < 1:
        raise UserError(f"batch_size is {batch_size}, but must be at least 1.")
    config = ModelConfig(
        model=os.path.expanduser(path),
        pretrained=None if pretrained is None else os.path.expanduser(pretrained),
        trust_remote_code=trust_remote_code,
        fast_path=fast_path,
    )
    compute, model = Compute.claim(ComputeConfig(device=str(device))), build_model(config)
    compute.place(model.network)
    model.network.eval()
    return Model(model, compute, batch_size)


class Model:
    """Each method gives float32 unit vectors on the CPU: [d] for one input, [n, d] for a list."""

    _projected = True

    def __init__(self, model: TwoTowerModel, compute: Compute, batch_size: int) -> None:
        self._model, self._compute, self._batch_size = model, compute, batch_size

    def encode_image(self, pictures: Any) -> Tensor:
        """Files, their bytes, Pillow images, or arrays of uint8 or of floats from 0 to 1.

        An array is [h, w], [h, w, channels] or [channels, h, w]; with four axes it is a list.
        """
        transform = self._transform("image")

        def prepared(image: Any) -> Any:
            if isinstance(image, _FILES):
                return transform(_read(image), None)
            return transform.transform(as_image(_untensored(image)), None)

        axes = getattr(pictures, "ndim", 0)
        is_one = isinstance(pictures, (*_FILES, Image.Image)) or axes in (2, 3)
        return self._encode(self._model.a, prepared, pictures, is_one=is_one)

    def encode_audio(self, sounds: Any, sample_rate: int | None = None) -> Tensor:
        """Files, their bytes, or arrays at `sample_rate`.

        An array is one clip: [frames], [frames, channels] or [channels, frames].
        """
        transform = self._transform("audio")

        def prepared(clip: Any) -> Any:
            if isinstance(clip, _FILES):
                return transform(_read(clip), None)
            if sample_rate is None or sample_rate < 1:
                raise UserError("an array does not tell its rate. Give sample_rate=, in hertz.")
            return transform.transform(as_waveform(_untensored(clip)), sample_rate, None)

        is_array = isinstance(sounds, np.ndarray | Tensor) and not _holds_names(sounds)
        is_one = isinstance(sounds, _FILES) or is_array
        return self._encode(self._model.a, prepared, sounds, is_one=is_one)

    def encode_text(self, texts: str | Iterable[str], *, query: bool = False) -> Tensor:
        """A text encoder gives them its document prompt, or with `query` its query prompt."""
        tower = (
            self._model.a
            if query and self._model.a.modality == self._model.b.modality
            else self._model.b
        )
        return self._encode(tower, as_string, texts, is_one=isinstance(texts, str))

    def _transform(self, modality: str) -> Any:
        if (own := self._model.a.modality) != modality:
            raise UserError(f"this model reads {own}, not {modality}. Use encode_{own}.")
        return self._model.a.transform()

    @torch.no_grad()
    def _encode(
        self, tower: Tower, transform: Callable[[Any], Any], given: Any, *, is_one: bool
    ) -> Tensor:
        inputs = [given] if is_one or not isinstance(given, Iterable) else list(given)
        if not inputs:
            has_width = self._model.has_text_tower and self._projected
            return self.encode_text([""])[:0] if has_width else torch.empty(0, 0)
        parts = []
        for start in range(0, len(inputs), self._batch_size):
            batch = []
            for place, item in enumerate(inputs[start : start + self._batch_size], start):
                try:
                    batch.append(transform(item))
                except BadSample as error:
                    name = item if isinstance(item, str | os.PathLike) else f"input {place}"
                    raise UserError(f"{name}: {error}") from None
            packed = self._compute.send(tower.collate(batch))
            parts.append(tower.features(packed, projected=self._projected).cpu())
        return parts[0][0] if is_one else torch.cat(parts)


class FirstTower(Model):
    """The features that `probe` and `embed` take, of whatever the first tower reads."""

    def __init__(
        self, model: TwoTowerModel, compute: Compute, batch_size: int, *, projected: bool
    ) -> None:
        super().__init__(model, compute, batch_size)
        self._projected = projected

    def encode(self, inputs: Any, sample_rate: int | None = None) -> Tensor:
        tower = self._model.a
        if tower.modality == "image":
            return self.encode_image(inputs)
        if tower.modality == "audio":
            return self.encode_audio(inputs, sample_rate)
        transform, modality = tower.transform(), find_modality(tower.modality)

        def prepared(item: Any) -> Any:
            if isinstance(item, _FILES) and not modality.is_text:
                return transform(_read(item), None)
            return modality.apply(transform, _untensored(item), None)

        return self._encode(tower, prepared, inputs, is_one=isinstance(inputs, _FILES))


def _read(file: str | bytes | os.PathLike[str]) -> bytes:
    if isinstance(file, bytes):
        return file
    try:
        path = Path(file).expanduser()
        check_file_size(path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise BadSample(f"the file cannot be read: {error.strerror}. Check its path.") from None


def _untensored(item: Any) -> Any:
    return item.numpy(force=True) if isinstance(item, Tensor) else item


def _holds_names(array: np.ndarray | Tensor) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "OU"
