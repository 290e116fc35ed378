"""A probe's datasets, their classes, and their features cut into what is fitted and tested."""

from __future__ import annotations

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hvdclip.config.evaluation import ProbeConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.description import printable
from hvdclip.data.index.stats import sorted_classes
from hvdclip.data.sample import BadRecord
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation.features.encoder import Encoder
from hvdclip.evaluation.features.saved import SavedFeatures, SavedSource, holds_features
from hvdclip.evaluation.metrics import classification
from hvdclip.evaluation.metrics.classification import count_classes
from hvdclip.evaluation.probe.folds import ColumnFolds, FileFolds, Folds
from hvdclip.evaluation.probe.labelled import Labelled
from hvdclip.evaluation.tasks.base import require

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    """`train` and `val` have only the `seen` classes, numbered anew. `test` has all."""

    fold: str | None
    seen: Tensor
    train: Labelled
    val: Labelled | None
    test: Labelled


@dataclass(frozen=True)
class Extracted:
    parts: dict[str, Labelled]
    train_ids: list[int]
    bad: list[BadRecord]
    folds: list[str] | None
    """Of each training row, where there is no test data."""


class ProbeData:
    def __init__(self, config: ProbeConfig, source: Encoder | SavedSource, tested: str) -> None:
        """`tested` is the split to test on, in data that has several."""
        self._config, self.source = config, source
        specs = {"train": config.train_data, "test": config.test_data, "val": config.val_data}
        self._specs = {role: spec for role, spec in specs.items() if spec}
        self.datasets = {x: self._open(x, tested if x == "test" else x) for x in self._specs}
        if len(kinds := {x.info.modality for x in self.datasets.values()}) > 1:
            raise UserError(f"the probe's data is {' and '.join(sorted(kinds))}. Give one kind.")
        self._refuse_leaks()
        self.classes, self.numbers = _match_classes(self.datasets)
        self.multi_label = any(x.info.multi_label for x in self.datasets.values())
        self._folds = None if config.test_data else self._open_folds()
        self.features = self._settle_features()
        self.names = {role: _name_of(x, self._specs[role]) for role, x in self.datasets.items()}
        self._held: Extracted | None = None

    def inputs(self) -> object:
        digests = list(map(self.source.digest, self.datasets.values()))
        return digests, self._folds and self._folds.digest

    @contextlib.contextmanager
    def holding(self, work: SharedWork) -> Iterator[None]:
        self._held = self.extract(work)
        try:
            yield
        finally:
            self._held = None

    def extract(self, work: SharedWork) -> Extracted:
        """Every worker must call it."""
        if self._held:
            return self._held
        parts, ids, bad = {}, {}, []
        for role, dataset in self.datasets.items():
            features = self.source.extract(work, dataset, self.features or "")
            targets = classification.targets_of(
                features.samples,
                self.numbers[role],
                len(self.classes),
                multi_label=self.multi_label,
            )
            parts[role], ids[role] = Labelled(features.vectors, targets), features.ids
            bad += features.bad
        folds = self._folds.of(work, ids["train"]) if self._folds else None
        if folds and work.group.rank == 0:
            sizes = Counter(folds)
            listed = ", ".join(f"{x} ({sizes[x]:,})" for x in sorted_classes(sizes))
            log.info("The folds, with their samples: %s", printable(listed))
        return Extracted(parts, ids["train"], bad, folds)

    def splits(self, data: Extracted) -> Iterator[Split]:
        train, val = data.parts["train"], data.parts.get("val")
        if data.folds is None:
            yield self._split(None, train, val, data.parts["test"])
            return
        for fold in sorted_classes(set(data.folds)):
            tested = torch.tensor([x == fold for x in data.folds])
            yield self._split(fold, train[~tested], val, train[tested])

    def _split(
        self, fold: str | None, train: Labelled, val: Labelled | None, test: Labelled
    ) -> Split:
        seen = count_classes(train.targets, len(self.classes)) > 0
        fitted = self._specs["train"] + (f" outside fold {fold}" if fold else "")
        if seen.sum() < (1 if self.multi_label else 2):
            raise UserError(
                f"the usable samples of {fitted} have {int(seen.sum())} class(es), which leaves a "
                "probe nothing to tell apart. Check the labels."
            )
        tested = count_classes(test.targets, len(self.classes)) > 0
        if not (seen & tested).any():
            ours, theirs = (self.classes[int(x.int().argmax())] for x in (seen, tested))
            raise UserError(
                f"{self._specs.get('test') or f'fold {fold}'} has no sample of any class in "
                f"{fitted}: one has {theirs!r}, and the other {ours!r}. Label both with the same "
                "names or numbers."
            )
        return Split(fold, seen, _among(seen, train), val and _among(seen, val), test)

    def _open(self, role: str, split: str) -> Dataset:
        spec, flag = self._specs[role], f"--{role}-labels"
        labels = getattr(self._config, f"{role}_labels")
        if isinstance(self.source, SavedSource):
            self.source, saved = self.source.open(spec, split)
            saved.take_labels(labels, flag)
            return saved
        if labels:
            raise UserError(f"{flag} is for saved features. Leave out either it or --model.")
        try:
            self.source, dataset = self.source.open(spec, self._config.reading, split)
        except UserError:
            if not holds_features(spec):
                raise
            raise UserError(
                f"{spec} holds saved features, which need no model. Leave out --model, or write "
                "`model: []` in a suite's entry."
            ) from None
        require(["labels"], dataset, spec, "linear_probe")
        return dataset

    def _open_folds(self) -> Folds:
        config, train = self._config, self.datasets["train"]
        if isinstance(train, SavedFeatures):
            return FileFolds(train, config.folds)
        return ColumnFolds(train, config.train_data, config.folds, config.reading)

    def _refuse_leaks(self) -> None:
        prints = {
            role: x.vectors_digest if isinstance(x, SavedFeatures) else x.info.fingerprint
            for role, x in self.datasets.items()
        }
        tested = prints.pop("test" if "test" in prints else "train")
        for role in (role for role, x in prints.items() if x == tested):
            raise UserError(
                f"the probe's {role} data, {self._specs[role]}, is the same as its test data, "
                "which it must never be fitted or tuned on. Give it other samples."
            )

    def _settle_features(self) -> str | None:
        """None for features that the user has made."""
        asked, train = self._config.features, self.datasets["train"]
        if not isinstance(train, SavedFeatures):
            return asked or "pooled"
        saved = train.provenance.features if train.provenance else None
        if asked and saved and asked != saved:
            raise UserError(
                f"{train.spec} holds {saved} features. Leave out --features, or embed the data "
                f"again with --features {asked}."
            )
        return saved


def count_repeats(test: Tensor, train: Tensor) -> int:
    """How many rows of `test` are also in `train`."""
    known = {hash(row.tobytes()) for row in train.numpy()}
    return sum(hash(row.tobytes()) in known for row in test.numpy())


def _name_of(dataset: Dataset, spec: str) -> str:
    """Saved features go by their data's name, so that several models' share a table."""
    folder = dataset.folder if isinstance(dataset, SavedFeatures) else None
    return str(folder.summary.get("data")) if folder else spec


def _match_classes(datasets: dict[str, Dataset]) -> tuple[list[str], dict[str, list[int]]]:
    """All classes, matched by name, and for each split the class of each of its labels."""
    trained = datasets["train"].info.classes
    used = {x for y in datasets.values() for x in y.info.classes if x not in y.info.unused_numbers}
    unused = {"0"} - used  # Labels that start at 1 leave no class 0.
    classes, numbers = [name for name in trained if name not in unused], {}
    places = {name: place for place, name in enumerate(classes)}
    for split, dataset in datasets.items():
        # Names may repeat, as two of ImageNet's do.
        if dataset.info.classes == trained and unused.isdisjoint(trained):
            numbers[split] = list(range(len(trained)))
            continue
        for name in dataset.info.classes:
            if name not in places and name not in unused:
                places[name] = len(classes)
                classes.append(name)
        numbers[split] = [places.get(name, 0) for name in dataset.info.classes]
    return classes, numbers


def _among(seen: Tensor, data: Labelled) -> Labelled:
    """With only the `seen` classes, numbered anew."""
    if seen.all():
        return data
    if data.targets.ndim == 2:
        return Labelled(data.vectors, data.targets[:, seen])
    kept = data[seen[data.targets]]
    return Labelled(kept.vectors, (seen.cumsum(0) - 1)[kept.targets])
