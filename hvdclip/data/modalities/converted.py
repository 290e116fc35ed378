"""A user's modality: a function converts each file into something that a tower already reads."""

from __future__ import annotations

from dataclasses import dataclass, field
from random import Random
from typing import Any

from PIL import Image

from hvdclip.config.data import ReadConfig
from hvdclip.data.batch import Transform
from hvdclip.data.modalities.base import Draw, Modality
from hvdclip.data.modalities.image import ImageModality, as_image
from hvdclip.data.sample import Content, decoding
from hvdclip.data.user_code import UserFunction


class ConvertedModality(Modality):
    def __init__(
        self, name: str, suffixes: tuple[str, ...], decode: UserFunction, target: Modality
    ) -> None:
        self.name, self.noun, self.suffixes, self.columns = name, f"{name} file", suffixes, (name,)
        self.decode, self.target, self.read_as = decode, target, target.name

    def decoded(self, content: Content) -> Any:
        assert isinstance(content, bytes)
        with decoding(self.noun, content, may_be_markup=True):
            return self.decode.function(content)

    def measure(self, content: Content) -> dict[str, float]:
        return self.measure_decoded(self.decoded(content))

    def measure_decoded(self, decoded: Any) -> dict[str, float]:
        return self.target.measure_decoded(decoded)

    def apply(self, transform: Any, decoded: Any, random: Random | None) -> Any:
        return self.target.apply(transform.then, decoded, random)

    def adapt(self, transform: Transform, config: ReadConfig) -> Transform:
        return _Convert(self, self.decode, transform)

    def preview(self, image: Transform) -> tuple[Transform, Draw]:
        transform, draw = self.target.preview(image)
        return _Convert(self, self.decode, transform), draw

    def thumbnail(self, content: Content) -> Image.Image | None:
        return as_image(self.decoded(content)) if isinstance(self.target, ImageModality) else None


@dataclass(frozen=True)
class _Convert:
    modality: ConvertedModality = field(repr=False)
    decode: UserFunction
    """For the repr, which keys the feature cache."""
    then: Transform

    def __call__(self, content: Content, random: Random | None) -> Any:
        return self.modality.apply(self, self.modality.decoded(content), random)
