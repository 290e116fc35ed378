"""All that depends on what kind of thing a sample's content is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from random import Random
from typing import Any

from PIL import Image

from hvdclip.config.data import ReadConfig
from hvdclip.data.batch import Transform
from hvdclip.data.sample import Content
from hvdclip.errors import UserError

# Gives a transform's output as an image with a side of so many pixels.
Draw = Callable[[Any, int], Image.Image]


class Modality(ABC):
    """Datasets, towers and stored files refer to it by `name`. It needs no torch."""

    name: str
    noun: str
    """What messages call one sample's content."""
    suffixes: tuple[str, ...] = ()
    """Of its files, in lower case and without the dot."""
    columns: tuple[str, ...] = ()
    """The table columns in which its files are sought before those that any modality may use."""
    is_text: bool = False
    """The content is a string in the data itself, of the same kind as its partner."""
    roles: tuple[str, str] = ("input", "caption")
    """What messages call the two sides of a pair."""

    read_as: str | None = None
    """The modality whose tower reads it, through `adapt`, in a model that has none for it."""
    frame_modality: str | None = None
    """Where it is a series of frames: their modality. A folder of such files is then a sample."""

    is_photographic: bool = False
    """CLIP's prompts, such as "a photo of a {c}", suit it."""
    may_be_imagenet: bool = False
    """A thousand numbered classes are taken to be ImageNet's."""

    @property
    def plural(self) -> str:
        return f"{self.noun}s"

    def recognises(self, content: bytes) -> bool:
        """By the first bytes, for content that a table holds without a file name."""
        return False

    @abstractmethod
    def measure(self, content: Content) -> dict[str, float]:
        """Decodes it, and gives the sizes that `hvdclip check` sums up. Raises `BadSample`."""

    @abstractmethod
    def measure_decoded(self, decoded: Any) -> dict[str, float]:
        """The same for what is already in memory, in the form that `apply` takes."""

    @abstractmethod
    def apply(self, transform: Any, decoded: Any, random: Random | None) -> Any:
        """What this modality's `transform` makes of content that is already in memory."""

    def as_content(self, decoded: Any) -> Content | None:
        """What a dataset holds in memory, without loss. None for what it cannot store so."""
        return None

    def adapt(self, transform: Transform, config: ReadConfig) -> Transform:
        """Its own transform, from that of the tower for `read_as`."""
        raise NotImplementedError

    def preview(self, image: Transform) -> tuple[Transform, Draw]:
        """How `check --preview` loads and draws it, given how that loads an image."""
        raise UserError(f"--preview cannot draw {self.plural}. Drop the flag.")

    def thumbnail(self, content: Content) -> Image.Image | None:
        """For the report, at any size. Raises `BadSample`."""
        return None

    def trial_inputs(self, transform: Any) -> tuple[list[Any], list[Any]]:
        """Made-up inputs to try an export on: as other libraries take them, and transformed."""
        raise NotImplementedError
