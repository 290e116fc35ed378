"""Merges the rows that hold the same file or text into one item with all their captions."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from random import Random

import torch
from torch import Tensor

from hvdclip.data.batch import LoadedBatch
from hvdclip.data.dataset import Dataset
from hvdclip.data.index.cache import digest_of
from hvdclip.data.modalities.registry import find_modality, modality_of
from hvdclip.data.sample import BadRecord, Content, Sample
from hvdclip.elastic.sharing import SharedWork
from hvdclip.evaluation.features.encoder import Encoder, Pass
from hvdclip.evaluation.features.subset import Subset
from hvdclip.evaluation.features.table import Features


@dataclass(frozen=True)
class Items:
    dataset: Dataset
    """One sample for each item. Where no row repeats another, it is the data itself."""
    rows: Sequence[int]
    """Each item's first row in the data."""
    bad: Sequence[BadRecord] = ()
    """The rows that belong to no item."""
    notes: Sequence[str] = ()

    def in_the_data(self, features: Features) -> Features:
        """Features of `dataset`, with the ids and the bad samples of the data itself."""
        bad = [*self.bad, *(replace(x, id=self.rows[x.id]) for x in features.bad)]
        ids = [self.rows[x] for x in features.ids]
        return replace(features, ids=ids, bad=sorted(bad, key=lambda x: x.id))


def find_items(work: SharedWork, encoder: Encoder, dataset: Dataset) -> Items:
    """Every worker must call it: they share one reading of the data, without decoding it.

    Names alone cannot tell, since two shards or tables may use one name for different files, and
    a file that is embedded in a table need have none.
    """
    unchanged = Items(dataset, range(len(dataset)))
    if dataset.info.has_scores and len(dataset.info.score_values or ()) != 1:
        return unchanged  # A sample has one score, so it cannot stand for several pairs.
    how = Pass("digests", _digest_columns, lambda columns: columns, transform=_Digest())
    read = encoder.extract(work, dataset, how)
    groups: dict[tuple[int | str, ...], list[int]] = {}
    for at, digest in enumerate(read.columns["digests"].tolist()):
        groups.setdefault((*digest, _file_name(read.samples[at].key)), []).append(at)
    if len(groups) == len(read.ids):
        return unchanged
    rows = [read.ids[group[0]] for group in groups.values()]
    merged = _Merged(dataset, rows, [[read.samples[at] for at in x] for x in groups.values()])
    modality = find_modality(dataset.info.modality)
    note = (
        f"{len(read.ids):,} rows hold {len(rows):,} different {modality.plural}. Each counts once, "
        f"with all its {modality.roles[1]}s."
    )
    return Items(merged, rows, read.bad, [note])


def digests_of(contents: Iterable[Content]) -> Tensor:
    """[n, 2] int64, the same for equal contents."""
    return _as_tensor(map(_digest, contents))


def _digest(content: Content) -> bytes:
    if isinstance(content, tuple):
        content = b"".join(map(_digest, content))
    elif isinstance(content, str):
        content = content.encode(errors="surrogatepass")
    return hashlib.sha256(content).digest()[:16]


def _as_tensor(digests: Iterable[bytes]) -> Tensor:
    return torch.frombuffer(bytearray(b"".join(digests)), dtype=torch.int64).view(-1, 2).clone()


@dataclass(frozen=True)
class _Digest:
    def __call__(self, content: Content, random: Random | None) -> bytes:
        return _digest(content)


def _digest_columns(rows: LoadedBatch) -> dict[str, Tensor]:
    return {"digests": _as_tensor(rows.inputs)}


def _file_name(key: str) -> str:
    """A copy under another name is another file. A path's folders can be spelled in many ways."""
    return re.split(r"[/\\]", key)[-1] if modality_of(key) else ""


class _Merged(Subset):
    def __init__(self, dataset: Dataset, ids: list[int], groups: list[list[Sample]]) -> None:
        super().__init__(dataset, ids)
        self._texts = [_distinct(x.texts for x in group) for group in groups]
        self._negatives = [_distinct(x.negatives for x in group) for group in groups]
        fingerprint = digest_of(self.info.fingerprint, self._texts, self._negatives)
        self.info = replace(self.info, fingerprint=fingerprint)

    def read(self, index: int) -> Sample:
        sample = super().read(index)
        return replace(sample, texts=self._texts[index], negatives=self._negatives[index])


def _distinct(lists: Iterable[Sequence[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text for texts in lists for text in texts))
