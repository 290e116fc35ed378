"""The one random-access interface to all data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from hvdclip.data.sample import Modality, Sample


@dataclass(frozen=True, kw_only=True)
class SourceInfo:
    layout: str
    """What was detected, in words."""
    modality: Modality
    fingerprint: str
    """Changes when the samples or their order do, and not when the data is moved or touched."""
    has_texts: bool = False
    has_negatives: bool = False
    has_scores: bool = False
    classes: tuple[str, ...] = ()
    """Class names by label; empty where the data has no labels."""
    multi_label: bool = False
    templates: tuple[str, ...] = ()
    """The data set's own zero-shot prompts, with `{c}` for the class."""


class Source(ABC):
    """Samples 0 to len - 1. Safe to read from several threads."""

    info: SourceInfo

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> Sample:
        """Raises `BadSample` for a lasting defect of this sample, and never for a passing one."""

    @abstractmethod
    def locate(self, index: int) -> tuple[str, str]:
        """The file, and the row or member, to name in a message."""
