"""The two sides of an open_clip model, on the fast path while it is open."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from hvdclip.data.batch import Transform
from hvdclip.data.modalities.image import Augmentation, ImageTransform
from hvdclip.data.modalities.text import TextTransform
from hvdclip.models.base import Collated, Tower, unit_vectors
from hvdclip.models.compiling import compile_tower
from hvdclip.models.open_clip.fast_path.paths import ImageFastPath, TextFastPath, text_module
from hvdclip.models.open_clip.private import encode_image_with_tokens
from hvdclip.models.open_clip.tokenizer import bound_cost
from hvdclip.models.pixels import PixelScaler, collate_pixels
from hvdclip.models.text_masks import masks_without_waits


class ImageTower(Tower):
    modality = "image"

    def __init__(self, network: Any, *, fast_path: bool) -> None:
        self._network = network
        self.preprocess_cfg = dict(network.visual.preprocess_cfg)
        self._scale = PixelScaler(self.preprocess_cfg["mean"], self.preprocess_cfg["std"])
        self._compiled: Callable[..., Tensor] | None = None
        self._fast_path = ImageFastPath.of(network) if fast_path else None

    @property
    def fast(self) -> bool:
        """Whether the next pass takes the fast path."""
        return self._fast_path is not None and self._fast_path.is_open()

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
        pixels, dtype = packed["pixels"], self._network.logit_scale.dtype
        if (path := self._fast_path) and path.is_open():
            patches = self._scale(path.cut(pixels), dtype)
            return path.encode(patches, projected=projected, compiled=bool(self._compiled))
        images = self._scale(pixels, dtype)
        # timm towers call their projection `head`. CLIP's ResNets have none apart from their pool.
        with _without(self._network.visual, [] if projected else ["proj", "head"]):
            return (self._compiled or self._network.encode_image)(images, normalize=False)

    def embed_with_tokens(self, packed: Collated) -> tuple[Tensor, Tensor]:
        images = self._scale(packed["pixels"], self._network.logit_scale.dtype)
        vectors, tokens = encode_image_with_tokens(self._network, images)
        return unit_vectors(vectors), tokens

    def compile(self) -> None:
        self._compiled = compile_tower(self._network.encode_image)
        # The compiler draws other random numbers than the fast path, and runs have begun with its.
        if getattr(getattr(self._network.visual, "patch_dropout", None), "prob", 0):
            self._fast_path = None


class TextTower(Tower):
    modality = "text"

    def __init__(self, network: Any, tokenizer: Any, *, fast_path: bool) -> None:
        self._network, self.tokenizer = network, tokenizer
        bound_cost(tokenizer)
        self._compiled: Callable[..., Tensor] | None = None
        self._fast_path = TextFastPath.of(network, tokenizer) if fast_path else None

    @property
    def fast(self) -> bool:
        """Whether the next pass takes the fast path."""
        return self._fast_path is not None and self._fast_path.is_open()

    def transform(self, aug_cfg: Sequence[str] = ()) -> Transform:
        return TextTransform()

    def collate(self, inputs: Sequence[Any]) -> Collated:
        if self._fast_path:
            return self._fast_path.collate(inputs)
        return {"tokens": self.tokenizer(list(inputs))}

    def encode(self, packed: Collated, *, projected: bool = True) -> Tensor:
        if self._fast_path and self._fast_path.is_open():
            return self._fast_path.encode(
                packed, projected=projected, compiled=bool(self._compiled)
            )
        tokens = self._fast_path.plain_tokens(packed) if self._fast_path else packed["tokens"]
        text = text_module(self._network)
        with (
            _without(text, [] if projected else ["text_projection", "proj"]),
            masks_without_waits(tokens.device),
        ):
            return (self._compiled or self._network.encode_text)(tokens, normalize=False)

    def compile(self) -> None:
        self._compiled = compile_tower(self._network.encode_text)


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
