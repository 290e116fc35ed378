"""The sides of a transformers two-tower model, each with the model's own preprocessing."""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from hvdclip.data.batch import Transform
from hvdclip.data.forks.packing import stack
from hvdclip.data.modalities.audio import AudioTransform
from hvdclip.data.modalities.audio_augmentation import AudioAugmentation
from hvdclip.data.modalities.image import Augmentation, ImageTransform
from hvdclip.data.modalities.text import TextTransform
from hvdclip.errors import UserError
from hvdclip.models.base import Collated, Tower
from hvdclip.models.compiling import compile_tower
from hvdclip.models.hf.log_mel import LogMel
from hvdclip.models.pixels import LONGEST_STRIP, PixelScaler, collate_pixels
from hvdclip.models.portable.timm_text import mean_token
from hvdclip.models.text_masks import masks_without_waits

# A tokenizer written in Rust fails when two threads use it at once.
TOKENIZER_LOCK = threading.Lock()

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


class ProjectedTower(Tower):
    def __init__(self, encoder: nn.Module, projection: nn.Module | None) -> None:
        self.encoder, self.projection = encoder, projection
        self._forward: Callable[..., Any] = encoder

    def compile(self) -> None:
        self._forward = compile_tower(self.encoder)

    @abstractmethod
    def _pool(self, packed: Collated, dtype: torch.dtype) -> Tensor: ...

    def encode(self, packed: Collated, *, projected: bool = True) -> Tensor:
        pooled = self._pool(packed, next(self.encoder.parameters()).dtype)
        return self.projection(pooled) if projected and self.projection is not None else pooled


@dataclass(frozen=True)
class _ProcessorTransform(ImageTransform):
    """Outside training the model's processor scales and crops, so the pixels are its own."""

    processor: Any = field(default=None, repr=False, compare=False)

    def transform(self, image: Image.Image, random: Random | None) -> np.ndarray:
        if random is not None or max(image.size) > LONGEST_STRIP * min(image.size):
            return super().transform(image, random)
        fitted = self.processor(image.convert("RGB"), do_rescale=False, do_normalize=False)
        return np.asarray(fitted["pixel_values"][0]).transpose(1, 2, 0).astype(np.uint8, order="C")


class ImageTower(ProjectedTower):
    modality = "image"

    def __init__(self, encoder: nn.Module, projection: nn.Module | None, processor: Any) -> None:
        super().__init__(encoder, projection)
        self.processor = processor
        self._crops = bool(processor.do_center_crop)
        size = processor.crop_size if self._crops else processor.size
        self._size = size.get("height"), size.get("width")
        if not all(self._size):
            raise UserError(
                "the model's image processor gives images of any size. Set do_center_crop and "
                "crop_size in its preprocessor_config.json."
            )
        mean, std = (
            (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        )
        white = 255 * (processor.rescale_factor if processor.do_rescale else 1)
        self._scale = PixelScaler(*((np.array(x) / white).tolist() for x in (mean, std)))

    def transform(self, aug_cfg: Sequence[str] = ()) -> Transform:
        return _ProcessorTransform(
            size=self._size,
            interpolation=_FILTERS.get(int(self.processor.resample), "bicubic"),
            resize_mode="shortest" if self._crops else "squash",
            augmentation=Augmentation.parse(aug_cfg),
            processor=self.processor,
        )

    def collate(self, inputs: Sequence[Any]) -> Collated:
        return collate_pixels(inputs)

    def _pool(self, packed: Collated, dtype: torch.dtype) -> Tensor:
        return self._forward(pixel_values=self._scale(packed["pixels"], dtype)).pooler_output


class AudioTower(ProjectedTower):
    modality = "audio"

    def __init__(self, encoder: nn.Module, projection: nn.Module | None, processor: Any) -> None:
        super().__init__(encoder, projection)
        self.processor = processor
        self._log_mel = LogMel(processor)

    def transform(self, aug_cfg: Sequence[str] = ()) -> Transform:
        own, augmentation = self.processor, AudioAugmentation.parse(aug_cfg)
        return AudioTransform(own.sampling_rate, own.max_length_s, own.padding, augmentation)

    def collate(self, inputs: Sequence[Any]) -> Collated:
        return {"waveforms": torch.from_numpy(stack(inputs))}

    def _pool(self, packed: Collated, dtype: torch.dtype) -> Tensor:
        features = self._log_mel(packed["waveforms"].to(dtype))
        # Every clip has been cropped, so a model with fusion has nothing to fuse.
        is_longer = features.new_zeros((len(features), 1), dtype=torch.bool)
        return self._forward(input_features=features[:, None], is_longer=is_longer).pooler_output


class TextTower(ProjectedTower):
    modality = "text"

    def __init__(
        self,
        encoder: nn.Module,
        projection: nn.Module | None,
        tokenizer: Any,
        *,
        reads_padding: bool,
        pooling: str,
    ) -> None:
        super().__init__(encoder, projection)
        self.tokenizer = tokenizer
        self.reads_padding, self._pooling = reads_padding, pooling

    def transform(self, aug_cfg: Sequence[str] = ()) -> Transform:
        return TextTransform()

    def collate(self, inputs: Sequence[Any]) -> Collated:
        with TOKENIZER_LOCK:
            tokens = self.tokenizer(
                list(inputs),
                padding="max_length" if self.reads_padding else "longest",
                truncation=True,
                return_attention_mask=not self.reads_padding,
                return_token_type_ids=False,
            )
        packed = {name: torch.from_numpy(np.array(x, np.int64)) for name, x in tokens.items()}
        if not self.reads_padding and packed["attention_mask"].all():
            del packed["attention_mask"]
        return packed

    def forget_last_call(self) -> None:
        """A tokenizer saves that call's length and padding, and CLAP's processor then cuts
        clips to them."""
        for name in ("max_length", "padding", "truncation"):
            self.tokenizer.init_kwargs.pop(name, None)
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            backend.no_truncation()
            backend.no_padding()

    def _pool(self, packed: Collated, dtype: torch.dtype) -> Tensor:
        tokens, is_padded = packed["input_ids"], self.reads_padding or "attention_mask" in packed
        if not is_padded:
            packed = packed | {"attention_mask": torch.ones_like(tokens)}
        with masks_without_waits(tokens.device, is_padded=is_padded):
            output = self._forward(**packed)
        if self._pooling == "mean":
            return mean_token(output, packed["attention_mask"])
        return output.last_hidden_state[:, 0] if self._pooling == "first" else output.pooler_output
