"""What a task is: built before the workers meet, then run by all of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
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

    def __init__(self, config: Any, encoder: Encoder) -> None:
        self.config, self.encoder = config, encoder
        self.key = digest_of(self.kind, repr(config))
        """Prefixes the names of its shared work."""

    @abstractmethod
    def run(self, work: SharedWork, output: Path | None = None) -> TaskOutput:
        """Every worker must call it, again after a reset. Files that it saves are named after
        `output`."""

    def open(self, spec: str | None, split: str) -> Dataset:
        """`encoder` then reads the modality of this data."""
        if spec is None:
            raise UserError(f"{self.kind} needs data. Add `data:` to its entry.")
        self.encoder, dataset = self.encoder.open(spec, self.config.reading, split)
        dataset = self.prepare(dataset)
        if self.needs:
            refuse_labelled_pairs(dataset, spec)
        for need in self.needs:
            if not getattr(dataset.info, NEEDS[need]):
                raise UserError(
                    f"{self.kind} needs {need}, but {spec} ({dataset.info.layout}) has none. "
                    "Check the path, and a table's column names."
                )
        return dataset

    def prepare(self, dataset: Dataset) -> Dataset:
        """What the task reads in place of the data that it has opened."""
        return dataset


class SingleDatasetTask(Task, ABC):
    config: TaskConfig

    def __init__(self, config: TaskConfig, encoder: Encoder) -> None:
        super().__init__(config, encoder)
        self.dataset = self.open(config.data, config.split)
        self.dataset_name = config.name or str(config.data)
