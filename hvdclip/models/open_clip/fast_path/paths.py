"""Each tower's fast path, and the decision, on every pass, whether to take it."""

from __future__ import annotations

import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hvdclip.models.base import Collated
from hvdclip.models.open_clip.fast_path import pooled_transformer
from hvdclip.models.open_clip.fast_path.watch import Watch

log = logging.getLogger(__name__)

# Relative to the vectors' norm. A GPU may compute in TF32, which keeps ten bits.
_TOLERANCE_ON_A_CPU, _TOLERANCE_ON_A_GPU = 1e-3, 2e-2
# Of unequal length and with a common beginning, so that padding and sharing are both tried.
_TRIAL_TEXTS = ("a dog", "a dog and two cats", "one red kite")


class FastPath(ABC):
    name: str

    def __init__(self, network: Any, skip: Collection[nn.Module]) -> None:
        self._network, self._watch = network, Watch(network, skip)
        self._agrees: bool | None = None
        self._has_spoken = False

    @abstractmethod
    def _fits(self) -> bool:
        """Whether the tower's settings are those that it computes."""

    @abstractmethod
    def _trial(self) -> tuple[Tensor, Tensor]:
        """Vectors of made-up inputs: by this path, and by the model's own forward pass."""

    def is_open(self) -> bool:
        """Whether the next pass may take it. The first that could runs the trial beforehand."""
        if self._agrees is False:
            return False
        if change := self._watch.change():
            if not self._has_spoken:
                self._has_spoken = True
                log.info(
                    "The %s tower has %s, so it runs without the fast path.", self.name, change
                )
            return False
        if not self._fits():
            return False
        if self._agrees is None:
            self._agrees = self._compare()
        return self._agrees

    def _compare(self) -> bool:
        """On the weights' own device, where a large model takes no longer than a step would."""
        device = self._network.logit_scale.device
        tolerance = _TOLERANCE_ON_A_CPU if device.type == "cpu" else _TOLERANCE_ON_A_GPU
        try:
            with (
                torch.no_grad(),
                torch.autocast(device.type, enabled=False),
                _without_random_draws(self._network),
            ):
                ours, theirs = (x.cpu() for x in self._trial())
            # Broken weights are no fault of either path, and are reported elsewhere.
            if not theirs.isfinite().all() or (ours - theirs).norm() <= tolerance * theirs.norm():
                return True
            problem = "gives other vectors than the model's own forward pass"
        except (AttributeError, TypeError, ValueError) as error:
            problem = f"fails on this model ({error})"
        log.warning(
            "the fast path of the %s tower %s, so the tower runs without it, and more slowly. "
            "--no-fast-path does the same without this warning.",
            self.name,
            problem,
        )
        return False


class ImageFastPath(FastPath):
    name = "image"

    @classmethod
    def of(cls, network: Any) -> ImageFastPath | None:
        if not pooled_transformer.fits_images(network.visual):
            return None
        return cls(network, skip=[x for x in network.children() if x is not network.visual])

    def cut(self, pixels: Tensor) -> Tensor:
        """Normalising this view makes the only copy that `encode` needs."""
        return pooled_transformer.cut_patches(self._network.visual, pixels)

    def encode(self, patches: Tensor, *, projected: bool = True, compiled: bool = False) -> Tensor:
        visual = self._network.visual
        pooled = pooled_transformer.pool_images(visual, patches, compiled=compiled)
        return _project(pooled, visual.proj) if projected else pooled

    def _fits(self) -> bool:
        return pooled_transformer.fits_images(self._network.visual)

    def _trial(self) -> tuple[Tensor, Tensor]:
        shape, generator = (1, 3, *self._network.visual.image_size), torch.Generator()
        image = torch.randn(shape, generator=generator).to(self._network.logit_scale)
        patches = self.cut(image.movedim(1, -1)).movedim(-1, -3)
        return self.encode(patches), self._network.encode_image(image, normalize=False)


class TextFastPath(FastPath):
    name = "text"

    def __init__(self, network: Any, tokenizer: Any) -> None:
        super().__init__(network, skip=[network.visual])
        self._text, self._tokenizer = text_module(network), tokenizer
        self._trial_batch = self.collate(_TRIAL_TEXTS)  # Later, a loader may hold the tokenizer.

    @classmethod
    def of(cls, network: Any, tokenizer: Any) -> TextFastPath | None:
        fits = pooled_transformer.fits_texts(text_module(network))
        return cls(network, tokenizer) if fits else None

    def collate(self, texts: Sequence[str]) -> Collated:
        """For either path, since a hook may come while a batch waits."""
        # The fast path has no dropout, so equal captions have equal vectors.
        places = {text: place for place, text in enumerate(sorted(set(texts)))}
        padded, rows = self._tokenizer(list(places)), torch.tensor([places[x] for x in texts])
        return pooled_transformer.pack_tokens(self._text, padded) | {"padded": padded, "rows": rows}

    @staticmethod
    def plain_tokens(packed: Collated) -> Tensor:
        """What the model's own forward pass takes."""
        return packed["padded"].index_select(0, packed["rows"])

    def encode(self, packed: Collated, *, projected: bool = True, compiled: bool = False) -> Tensor:
        pooled = pooled_transformer.pool_texts(self._text, packed, compiled=compiled)
        vectors = _project(pooled, self._text.text_projection) if projected else pooled
        return vectors.index_select(0, packed["rows"])

    def _fits(self) -> bool:
        return pooled_transformer.fits_texts(self._text)

    def _trial(self) -> tuple[Tensor, Tensor]:
        device = self._network.logit_scale.device
        packed = {name: x.to(device) for name, x in self._trial_batch.items()}
        theirs = self._network.encode_text(self.plain_tokens(packed), normalize=False)
        return self.encode(packed), theirs


def text_module(network: Any) -> Any:
    """open_clip's plain CLIP is its own text tower."""
    return getattr(network, "text", network)


def _project(pooled: Tensor, projection: Tensor | nn.Module | None) -> Tensor:
    if projection is None:
        return pooled
    return projection(pooled) if isinstance(projection, nn.Module) else pooled @ projection


@contextlib.contextmanager
def _without_random_draws(network: nn.Module) -> Iterator[None]:
    """Patch dropout draws in train mode. Each module gets its own mode back."""
    training = [x for x in network.modules() if x.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
