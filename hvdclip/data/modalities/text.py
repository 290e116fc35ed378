"""The first tower's input when it reads text."""

from __future__ import annotations

from dataclasses import dataclass
from random import Random

from hvdclip.data.sample import Content


@dataclass(frozen=True)
class TextTransform:
    """Passes the text on: the model tokenizes a micro-batch at a time."""

    def __call__(self, content: Content, random: Random | None) -> str:
        assert isinstance(content, str)
        return content
