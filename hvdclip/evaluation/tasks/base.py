"""What a task is: built before the workers meet, then run by all of them."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

from hvdclip.config.evaluation import DatasetConfig, TaskConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.index.cache import digest_of
from hvdclip.data.opening import refuse_labelled_pairs
from hvdclip.data.sample import BadRecord
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation.features.encoder import Encoder, describe_bad
from hvdclip.evaluation.features.source import FeatureSource
from hvdclip.evaluation.features.widths import narrowed

# What a task may need of its data, and the field of `DatasetInfo` that says it is there.
NEEDS = {
    "captions": "has_texts",
    "labels": "classes",
    "scores": "has_scores",
    "questions": "has_questions",
}


@dataclass
class TaskOutput:
    metrics: dict[str, float]
    samples: int
    bad: list[BadRecord]
    metadata: dict[str, Any] = field(default_factory=dict)
    """How the numbers were made, for the result file."""
    details: dict[str, Any] = field(default_factory=dict)
    """For a report, and bounded in size."""
    notes: list[str] = field(default_factory=list)
    """Rules that had to be applied, which the user is warned of."""

    def warnings(self) -> list[str]:
        if not self.bad:
            return self.notes
        first = describe_bad(self.bad[0])
        return [f"left out {len(self.bad):,} bad sample(s). The first is {first}", *self.notes]


class Task(ABC):
    """The constructor opens the data and refuses what cannot work. It calls no collective."""

    config_class: ClassVar[type[DatasetConfig]] = TaskConfig
    kind: str
    """Its name in a result: CLIP_benchmark's, where that has one."""
    needs: Sequence[str] = ()
    dataset_name: str
    metrics: Sequence[str] = ()
    """The names that it will give."""
    headline: Sequence[str] = ()
    """Those to show in a table; all, if empty."""

    def __init__(self, config: Any, encoder: FeatureSource) -> None:
        self.config, self.encoder = config, encoder

    @property
    def key(self) -> str:
        """Prefixes the names of its shared work, which other models of the job must not reuse."""
        return digest_of(self.kind, repr(self.config), self.encoder.weights)

    @abstractmethod
    def run(self, work: SharedWork, output: Path | None = None) -> TaskOutput:
        """Every worker must call it, again after a reset. Files that it saves are named after
        `output`."""

    def variants(self) -> Sequence[Task]:
        """The tasks, of one result each, that its settings ask for."""
        return [self]

    def holding_features(self, work: SharedWork) -> AbstractContextManager[None]:
        """Within it, its variants share one extraction. Every worker must enter it."""
        return nullcontext()

    def inputs(self) -> object | None:
        """All besides its settings that the result depends on, as JSON. With None, an earlier
        result is never kept."""
        return None

    def can_use_any(self, bad: Sequence[BadRecord]) -> bool:
        """Whether a sample that an earlier job left out has been mended."""
        return True

    def has_saved(self, output: Path) -> bool:
        """Whether the files that `run` would save are there already."""
        return True

    def digest(self) -> str | None:
        if (inputs := self.inputs()) is None:
            return None
        config = replace(self.config, reading=replace(self.config.reading, workers=0))
        model = self.encoder.describe()
        return digest_of(version("hvdclip"), self.kind, repr(config), model, inputs)


def require(needs: Sequence[str], dataset: Dataset, spec: str, task: str) -> None:
    if needs:
        refuse_labelled_pairs(dataset, spec)
    for need in needs:
        if not getattr(dataset.info, NEEDS[need]):
            raise UserError(
                f"{task} needs {need}, but {spec} ({dataset.info.layout}) has none. "
                "Check the path, and a table's column names."
            )


class SingleDatasetTask(Task, ABC):
    config: TaskConfig
    encoder: Encoder
    needs_text_tower = True

    def __init__(self, config: TaskConfig, encoder: Encoder) -> None:
        super().__init__(config, encoder)
        if self.needs_text_tower:
            encoder.model.require_text_tower()
        self.dataset = self.open(config.data, config.split)
        self.dataset_name = config.name or str(config.data)

    def variants(self) -> Sequence[Task]:
        """One for the whole vectors, and one for each of `--matryoshka-dims`."""
        widths = dict.fromkeys(self.config.matryoshka_dims)
        if widths and self.encoder.model.has_text_tower:
            narrowed(self.encoder.embed_alone([""]), max(widths))  # It refuses before any work.
        return [self.at_width(width) for width in (None, *widths)]

    def at_width(self, width: int | None) -> SingleDatasetTask:
        task = copy.copy(self)
        task.config = replace(self.config, matryoshka_dims=(width,) if width else ())
        task.encoder = replace(self.encoder, width=width)
        return task

    def holding_features(self, work: SharedWork) -> AbstractContextManager[None]:
        return self.encoder.held.holding() if self.config.matryoshka_dims else nullcontext()

    def open(self, spec: str | None, split: str) -> Dataset:
        """`encoder` then reads the modality of this data."""
        if spec is None:
            raise UserError(f"{self.kind} needs data. Add `data:` to its entry.")
        self.encoder, dataset = self.encoder.open(spec, self.config.reading, split)
        dataset = self.prepare(dataset)
        require(self.needs, dataset, spec, self.kind)
        return dataset

    def prepare(self, dataset: Dataset) -> Dataset:
        """What the task reads in place of the data that it has opened."""
        return dataset
