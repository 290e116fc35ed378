"""The two sides of an open_clip model, on the fast path where it fits."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hvdclip.data.batch import Transform
from hvdclip.data.modalities.image import Augmentation, ImageTransform
from hvdclip.data.modalities.text import TextTransform
from hvdclip.models.base import Collated, Tower, unit_vectors
from hvdclip.models.open_clip.fast_path import pooled_transformer
from hvdclip.models.open_clip.tokenizer import bound_cost
from hvdclip.models.pixels import PixelScaler, collate_pixels


class ImageTower(Tower):
    modality = "image"

    def __init__(self, network: Any) -> None:
        self._network = network
        self.preprocess_cfg = dict(network.visual.preprocess_cfg)
        self._scale = PixelScaler(self.preprocess_cfg["mean"], self.preprocess_cfg["std"])
        self._encode_image = network.encode_image
        self.fast = pooled_transformer.fits_images(network.visual)

    def transform(self, aug_cfg: Sequence[str] = ()) -> Transform:
        config, size = self.preprocess_cfg, self.preprocess_cfg["size"]
        return ImageTransform(
            size=(size, size) if isinstance(size, int) else tuple(size),
            interpolation="bilinear" if config["interpolation"] == "bilinear" else "bicubic",
            resize_mode=config["resize_mode"],
            fill=config["fill_color"],
            augmentation=Augmentation.parse(aug_cfg),
        )

    def collate(self, inputs: Sequence[Any]) -> Collated:
        return collate_pixels(inputs)

    def encode(self, packed: Collated, *, projected: bool = True) -> Tensor:
        visual = self._network.visual
        images = self._scale(packed["pixels"], self._network.logit_scale.dtype)
        if self.fast:
            pooled = pooled_transformer.pool_images(visual, images)
            return _project(pooled, visual.proj) if projected else pooled
        # timm towers call their projection `head`. CLIP's ResNets have none apart from their pool.
        with _without(visual, [] if projected else ["proj", "head"]):
            return self._encode_image(images, normalize=False)

    def embed_with_tokens(self, packed: Collated) -> tuple[Tensor, Tensor]:
        images = self._scale(packed["pixels"], self._network.logit_scale.dtype)
        vectors, tokens = self._network._encode_image(images, normalize=False)
        return unit_vectors(vectors), tokens

    def compile(self) -> None:
        self.fast = False
        self._encode_image = torch.compile(self._encode_image)


class TextTower(Tower):
    modality = "text"

    def __init__(self, network: Any, tokenizer: Any) -> None:
        self._text = getattr(network, "text", network)
        self._encode_text = network.encode_text
        self.tokenizer = tokenizer
        bound_cost(tokenizer)
        self.fast = pooled_transformer.fits_texts(self._text)

    def transform(self, aug_cfg: Sequence[str] = ()) -> Transform:
        return TextTransform()

    def collate(self, inputs: Sequence[Any]) -> Collated:
        if not self.fast:
            return {"tokens": self.tokenizer(list(inputs))}
        # The fast path has no dropout, so equal captions have equal vectors.
        places = {text: place for place, text in enumerate(sorted(set(inputs)))}
        packed = pooled_transformer.pack_tokens(self._text, self.tokenizer(list(places)))
        return packed | {"rows": torch.tensor([places[text] for text in inputs])}

    def encode(self, packed: Collated, *, projected: bool = True) -> Tensor:
        if self.fast:
            pooled = pooled_transformer.pool_texts(self._text, packed)
            vectors = _project(pooled, self._text.text_projection) if projected else pooled
            return vectors.index_select(0, packed["rows"])
        with _without(self._text, [] if projected else ["text_projection", "proj"]):
            return self._encode_text(packed["tokens"], normalize=False)

    def compile(self) -> None:
        self.fast = False  # Its shapes change with every batch.
        self._encode_text = torch.compile(self._encode_text)


def _project(pooled: Tensor, projection: Tensor | nn.Module | None) -> Tensor:
    if projection is None:
        return pooled
    return projection(pooled) if isinstance(projection, nn.Module) else pooled @ projection


@contextlib.contextmanager
def _without(module: nn.Module, names: Sequence[str]) -> Iterator[None]:
    """Run `module` with those of these projections that it has taken out."""
    taken = {x: getattr(module, x) for x in names if getattr(module, x, None) is not None}
    for name, projection in taken.items():
        setattr(module, name, nn.Sequential() if isinstance(projection, nn.Module) else None)
    try:
        yield
    finally:
        for name, projection in taken.items():
            setattr(module, name, projection)
