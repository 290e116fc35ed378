"""An audio tower that is given each clip as its own feature extractor prepares it, unpadded.

Padding to a batch's longest clip would change the features of Wav2Vec2 and its kin, which
normalise over time. So only inputs of one shape share a forward pass.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hvdclip.data.batch import Transform
from hvdclip.data.forks.packing import stack
from hvdclip.data.modalities.audio import AudioTransform
from hvdclip.data.modalities.audio_augmentation import AudioAugmentation
from hvdclip.models.base import Collated, Tower

_MOST_SECONDS = 30
_FEWEST_SECONDS = 0.1  # Shorter clips do not fill the first window of a convolution or a spectrum.


@dataclass(frozen=True)
class _ExtractorTransform(AudioTransform):
    """Gives the network's input for one clip. Outside training, it reads a clip's beginning."""

    extractor: Any = field(default=None, repr=False, compare=False)
    input_name: str = ""

    def _draw(self, random: Random | None) -> tuple[float, float]:
        return super()._draw(random) if random else (0, 1)

    def _filled(self, mono: np.ndarray, length: int) -> np.ndarray:
        mono = np.pad(mono, (0, max(0, round(_FEWEST_SECONDS * self.rate) - len(mono))))
        inputs = self.extractor(mono, sampling_rate=self.rate, return_tensors="np")
        frames = np.asarray(inputs[self.input_name][0], np.float32)
        mask = inputs.get("attention_mask", [()])[0]
        # Wav2Vec2-BERT's extractor pads even a single clip.
        return frames[: int(np.sum(mask))] if len(mask) == len(frames) else frames


class BackboneAudioTower(Tower):
    modality = "audio"

    def __init__(
        self,
        network: Any,
        extractor: Any,
        pool: Callable[[nn.Module, Tensor], Tensor],
        pooling: str,
    ) -> None:
        self._network, self._extractor = network, extractor
        self._pool, self.pooling = pool, pooling

    def transform(self, aug_cfg: Sequence[str] = ()) -> Transform:
        return clip_transform(self._network, self._extractor, aug_cfg)

    def collate(self, inputs: Sequence[Any]) -> Collated:
        by_shape = defaultdict(list)
        for row, clip in enumerate(inputs):
            by_shape[clip.shape].append(row)
        packed = {
            f"clips.{number}": torch.from_numpy(stack([inputs[row] for row in rows]))
            for number, rows in enumerate(by_shape.values())
        }
        order = torch.tensor([row for rows in by_shape.values() for row in rows])
        return packed | {"places": order.argsort()}

    def encode(self, packed: Collated, *, projected: bool = True) -> Tensor:
        dtype = next(self._network.parameters()).dtype
        groups = (packed[f"clips.{number}"].to(dtype) for number in range(len(packed) - 1))
        return torch.cat([self._pool(self._network, x) for x in groups])[packed["places"]]


def clip_transform(network: Any, extractor: Any, aug_cfg: Sequence[str] = ()) -> AudioTransform:
    seconds = getattr(extractor, "chunk_length", None) or getattr(extractor, "max_length_s", None)
    return _ExtractorTransform(
        extractor.sampling_rate,
        seconds or _MOST_SECONDS,
        "pad",
        AudioAugmentation.parse(aug_cfg),
        extractor,
        network.main_input_name,
    )
