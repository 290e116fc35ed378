"""The one random-access interface to all data."""

from __future__ import annotations

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from hvdclip.data.sample import BadSample, Sample

# How many neighbours a large dataset is shuffled by, and a remote shard is read by.
BLOCK = 64


@dataclass(frozen=True, kw_only=True)
class DatasetInfo:
    layout: str
    """What was detected, in words."""
    modality: str
    """Its name in `modalities.registry`."""
    fingerprint: str
    """Changes when the samples or their order do, and not when the data is moved or touched."""
    has_texts: bool = False
    has_negatives: bool = False
    has_scores: bool = False
    classes: tuple[str, ...] = ()
    """Class names by label; empty where the data has no labels."""
    unused_numbers: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """Those of `classes` that are no label of the data, and only let the others keep theirs."""
    multi_label: bool = False
    templates: tuple[str, ...] = ()
    """The dataset's own zero-shot prompts, with `{c}` for the class."""
    has_questions: bool = False
    has_answers: bool = False
    score_bounds: tuple[float, float] | None = None
    """The lowest and the highest score."""
    score_values: tuple[float, ...] | None = None
    """The distinct scores, where they are few."""
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict, compare=False)
    """The columns or keys that were taken for each role."""
    remarks: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    """What else was decided for the user, such as where the files are, each with a heading."""
    split: str | None = field(default=None, compare=False)
    """The split that it holds, where one was chosen among several."""
    listed_files: int = field(default=0, compare=False)
    """How many shards, tables or loose samples were found."""
    missing_files: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The loose files that it names, but that were not there when it was opened."""
    warnings: tuple[str, ...] = ()
    """Defects that cost samples without leaving a bad one to name, such as a cut shard."""


class Dataset(ABC):
    """Samples 0 to len - 1. Safe to read from several threads."""

    info: DatasetInfo
    remote = False
    """Reads wait on a network, so it pays to make many at once."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> Sample:
        """Raises `BadSample` for a lasting defect of this sample, and never for a passing one."""

    @abstractmethod
    def locate(self, index: int) -> tuple[str, str]:
        """The file, and the row or member, to name in a message."""

    def key_of(self, index: int) -> str:
        """The sample's `key`, or where a bad one has none its place."""
        with contextlib.suppress(BadSample):
            return self.read(index).key
        return ", ".join(self.locate(index))

    def share_memory(self, sharers: int) -> None:  # noqa: B027
        """Makes this one of so many datasets or copies, which keep to one memory bound together."""

    def first_score_outside(
        self,
        low: float = -math.inf,
        high: float = math.inf,
        *,
        allowed: Collection[float] | None = None,
    ) -> int | None:
        """The first sample whose score is outside [low, high] or not `allowed`.

        Where there is none, the answer comes from the index and no sample is read.
        """
        bounds, values = self.info.score_bounds, self.info.score_values
        if bounds is None:
            return None
        listed = allowed is None or (values is not None and set(values) <= set(allowed))
        if listed and low <= bounds[0] and bounds[1] <= high:
            return None
        for index in range(len(self)):
            with contextlib.suppress(BadSample):
                score = self.read(index).score
                if score is None:
                    continue
                if not low <= score <= high or (allowed is not None and score not in allowed):
                    return index
        return None
