"""Saved features as a dataset, which needs no model."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdclip.config.data import ReadConfig
from hvdclip.config.model import FORCED_SIZES
from hvdclip.config.weights import OWN_WEIGHTS
from hvdclip.data.dataset import Dataset, DatasetInfo
from hvdclip.data.index.cache import digest_of
from hvdclip.data.index.stats import number_classes
from hvdclip.data.sample import Sample
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation.features import arrays
from hvdclip.evaluation.features.embed_folder import EmbedFolder, is_embed_folder
from hvdclip.evaluation.features.provenance import Provenance
from hvdclip.evaluation.features.source import require_agreement
from hvdclip.evaluation.features.table import Features
from hvdclip.models.compute import Compute

_FEATURES = "features.npy"


def holds_features(spec: str) -> bool:
    return spec.lower().endswith(arrays.SUFFIXES) or os.path.isfile(os.path.join(spec, _FEATURES))


class SavedFeatures(Dataset):
    """The vectors are checked at once, but are in memory only while they are used."""

    def __init__(self, spec: str, split: str) -> None:
        if not holds_features(spec):
            raise UserError(
                f"{spec} holds no saved features: it is neither a folder that `hvdclip embed` "
                "wrote nor a .npy or .npz file. Check the path, or give --model to encode it."
            )
        self.path = Path(spec, _FEATURES) if os.path.isdir(spec) else Path(spec)
        is_ours = self.path.name == _FEATURES and is_embed_folder(self.path.parent)
        self.folder = EmbedFolder(self.path.parent) if is_ours else None
        self.provenance = self.folder.provenance if self.folder else None
        self.spec, self._split = spec, split
        vectors = arrays.read_vectors(self.path, split, np.float32)
        self._count, self.width = vectors.shape
        self.vectors_digest = hashlib.sha256(vectors.data).hexdigest()
        self.info = DatasetInfo(
            layout="saved features", modality="features", fingerprint=self.vectors_digest
        )
        self._keys: Sequence[object] = range(self._count)
        self._labels: Sequence[tuple[int, ...]] = [()] * self._count
        if self.folder:
            self.folder.require_rows(_FEATURES, self._count)
            rows = ((x.key, x.labels) for x in self.folder.samples())
            self._keys, self._labels = zip(*rows, strict=True)

    def take_labels(self, file: str | None, flag: str) -> None:
        """Those of `file`, or else those that were saved with the features."""
        if self.folder and self.folder.classes and not file:
            return self._label(self.folder.classes, self._labels)
        found = (Path(file), None) if file else arrays.labels_beside(self.path, self._split)
        if found is None:
            raise UserError(f"{self.spec} has no labels. Give a file of them as {flag}.")
        labels = self.read_column(*found)
        if isinstance(labels, np.ndarray):
            classes = tuple(map(str, range(labels.shape[1])))
            return self._label(classes, [tuple(x.nonzero()[0].tolist()) for x in labels])
        classes, numbers = number_classes(set(labels), (), str(found[0]))
        by_name = {name: (number,) for name, number in numbers.items()}
        return self._label(classes, [by_name[name] for name in labels])

    def read_column(self, path: Path, member: str | None = None) -> list[str] | np.ndarray:
        column = arrays.read_labels(path, member, len(self))
        if len(column) != len(self):
            raise UserError(
                f"{path} has {len(column):,} entries, and {self.path} has {len(self):,} rows. Give "
                "one for each row, in the same order."
            )
        return column

    def _label(self, classes: tuple[str, ...], labels: Sequence[tuple[int, ...]]) -> None:
        used = {classes[x] for row in set(labels) for x in row}
        self._labels = labels
        self.info = replace(
            self.info,
            classes=classes,
            unused_numbers=frozenset(filter(str.isdecimal, classes)) - used,
            multi_label=any(len(row) != 1 for row in labels),
            fingerprint=digest_of(self.vectors_digest, labels),
        )

    def vectors(self, dtype: torch.dtype) -> Tensor:
        kind = np.float64 if dtype == torch.float64 else np.float32
        vectors = arrays.read_vectors(self.path, self._split, kind)
        if hashlib.sha256(vectors.astype(np.float32, copy=False).data).hexdigest() != (
            self.vectors_digest
        ):
            raise UserError(f"{self.path} has changed since the job began. Give the command again.")
        return torch.from_numpy(vectors)

    def __len__(self) -> int:
        return self._count

    def read(self, index: int) -> Sample:
        return Sample(str(self._keys[index]), b"", labels=self._labels[index])

    def locate(self, index: int) -> tuple[str, str]:
        return str(self.path), f"row {index}"


@dataclass(frozen=True)
class SavedSource:
    """Stands in for the model that made `saved`."""

    compute: Compute
    saved: SavedFeatures | None = None
    weights: str = "saved"

    def open(self, spec: str, split: str) -> tuple[SavedSource, SavedFeatures]:
        """It refuses features of another kind than the first that it opened."""
        new = SavedFeatures(spec, split)
        if (old := self.saved) is None:
            return replace(self, saved=new), new
        if old.width != new.width or (
            old.provenance and new.provenance and old.provenance.differs_from(new.provenance)
        ):
            raise UserError(
                f"{_kind(old)}, but {_kind(new)}. Save both with the same model, weights, "
                "--pooling and --features."
            )
        return self, new

    def extract(self, work: SharedWork, dataset: Dataset, how: str) -> Features:
        assert isinstance(dataset, SavedFeatures)
        require_agreement(work, dataset.info.fingerprint, "features.saved")
        ids, vectors = list(range(len(dataset))), dataset.vectors(self.compute.dtype)
        return Features(ids, list(map(dataset.read, ids)), [], {"vectors": vectors})

    def digest(self, dataset: Dataset) -> str:
        return digest_of(self.compute.precision, dataset.info.fingerprint, dataset.info.classes)

    def describe(self) -> dict[str, Any]:
        assert self.saved is not None
        own = {"model": self.saved.spec, "pretrained": None, "modality": None}
        summary = self.saved.folder.summary if self.saved.folder else {}
        names = (*own, "step", "pooling", *FORCED_SIZES, *vars(OWN_WEIGHTS))
        return own | {k: summary[k] for k in names if k in summary} | {"notes": []}

    def provenance(self, features: str, reading: ReadConfig) -> Provenance | None:
        return self.saved.provenance if self.saved else None


def _kind(saved: SavedFeatures) -> str:
    made = saved.provenance
    origin = f" ({made.features}, of {made.model})" if made else ""
    return f"{saved.spec} holds features of width {saved.width}{origin}"
