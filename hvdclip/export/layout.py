"""What the exporter needs to know of one library's layout."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from torch import Tensor


class Layout(ABC):
    """The constructor refuses a model that the library cannot hold."""

    def __init__(self, model: Any, *, trust_remote_code: bool) -> None:
        self.model, self.trust_remote_code = model, trust_remote_code

    @abstractmethod
    def write(self, folder: Path) -> None: ...

    def point_to(self, folder: Path, location: Path) -> None:  # noqa: B027
        """Make any absolute path in the written `folder` right for when it is at `location`."""

    @abstractmethod
    def embed(self, folder: Path, contents: list[Any], texts: list[str]) -> tuple[Tensor, Tensor]:
        """Both towers' vectors as a user gets them: with the library, and nothing of ours.

        `contents` are Pillow images, waveforms at the model's rate, or texts. Each result is
        [inputs, width], or [ways, inputs, width] if there are several ways to call the library.
        """

    @abstractmethod
    def usage(self) -> str:
        """Python for the model card, which reads the folder from a variable of that name."""

    def notes(self) -> list[str]:
        """Where the export differs from the model."""
        return []
