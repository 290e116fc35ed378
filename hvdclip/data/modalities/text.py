"""Texts as the first tower's input."""

from __future__ import annotations

from dataclasses import dataclass
from random import Random
from typing import Any

from hvdclip.data.modalities.base import Modality
from hvdclip.data.sample import BadSample, Content

TRIAL_TEXTS = ["A dog barks.", "two red cafés, 3 km apart", "the longest of these texts " * 200]


class TextModality(Modality):
    name = noun = "text"
    is_text = True
    roles = ("anchor", "positive")

    def measure(self, content: Content) -> dict[str, float]:
        return self.measure_decoded(content)

    def measure_decoded(self, decoded: Any) -> dict[str, float]:
        return {"text_words": len(as_string(decoded).split())}

    def apply(self, transform: TextTransform, decoded: Any, random: Random | None) -> str:
        return transform(as_string(decoded), random)

    def trial_inputs(self, transform: TextTransform) -> tuple[list[Any], list[Any]]:
        return TRIAL_TEXTS, TRIAL_TEXTS


def as_string(given: Any) -> str:
    if not isinstance(given, str):
        raise BadSample(f"it is a {type(given).__name__}. Give strings.")
    return str(given)


@dataclass(frozen=True)
class TextTransform:
    """Passes the text on: the model tokenizes a micro-batch at a time."""

    def __call__(self, content: Content, random: Random | None) -> str:
        assert isinstance(content, str)
        return content
