"""Predefined folds, such as ESC-50's, whose related clips must never be split."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from hvdclip.config.data import ReadConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.index.cache import digest_of
from hvdclip.data.opening import open_dataset
from hvdclip.data.sample import BadSample
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation.features.arrays import refuse_missing_values
from hvdclip.evaluation.features.saved import SavedFeatures

_ROWS_AT_ONCE = 256
_MOST_FOLDS = 1000
NO_TEST_DATA = "give --test-data, or --folds to test on predefined folds of --train-data"


class Folds(Protocol):
    digest: str

    def of(self, work: SharedWork, ids: list[int]) -> list[str]:
        """Each of these samples' fold. Every worker must call it."""


class ColumnFolds:
    """The table is opened again with the column for its labels, so it may be of any kind."""

    def __init__(self, data: Dataset, spec: str, column: str | None, reading: ReadConfig) -> None:
        refusal = UserError(
            f"--folds names a table's column of folds, other than that of its labels, and {spec} "
            f"is read as: {data.info.layout}. Give such a table, or --test-data."
            if column
            else f"{NO_TEST_DATA}."
        )
        if not data.info.columns:
            raise refusal
        roles = reading.roles() | {"label": (column or "fold",)}
        columns = [f"{role}={x}" for role, names in roles.items() for x in names or [""]]
        reading = replace(reading, columns=tuple(columns), csv_label_key=None, label_separator=None)
        try:
            self._table = open_dataset(
                spec, reading, split="train", modality=data.info.modality, quiet=True
            )
        except UserError as error:
            raise UserError(f"--folds {column}: {error}") if column else refusal from None
        info = self._table.info
        own, other = (x.columns.get("label") for x in (info, data.info))
        if not own or own == other or len(self._table) != len(data) or info.multi_label:
            raise refusal
        _check(set(info.classes) - info.unused_numbers, spec)
        self.digest = digest_of(info.fingerprint)

    def of(self, work: SharedWork, ids: list[int]) -> list[str]:
        starts = range(0, len(ids), _ROWS_AT_ONCE)

        def read(mine: Sequence[int]) -> Iterator[list[str]]:
            for start in (starts[x] for x in mine):
                yield list(map(self._read, ids[start : start + _ROWS_AT_ONCE]))

        name = f"folds.{digest_of(self.digest, ids)}"
        return [x for piece in work.map(name, len(starts), read) for x in piece]

    def _read(self, index: int) -> str:
        try:
            return self._table.info.classes[self._table.read(index).labels[0]]
        except BadSample:
            place = ", ".join(self._table.locate(index))
            raise UserError(
                f"{place}: the fold is empty. Give it one, or remove the row."
            ) from None


class FileFolds:
    def __init__(self, saved: SavedFeatures, file: str | None) -> None:
        if file is None:
            raise UserError(f"{NO_TEST_DATA}.")
        if not Path(file).is_file():
            raise UserError(
                f"there is no file {file}. For saved features, give --folds a file with each row's "
                "fold."
            )
        names = saved.read_column(Path(file))
        if not isinstance(names, list):
            raise UserError(f"{file} gives some rows several folds, or none. Give each row one.")
        _check(set(names), file)
        self._names, self.digest = names, digest_of(names)

    def of(self, work: SharedWork, ids: list[int]) -> list[str]:
        return [self._names[x] for x in ids]


def _check(names: set[str], origin: str) -> None:
    refuse_missing_values(names, origin)
    if not 2 <= (folds := len(names)) <= _MOST_FOLDS:
        raise UserError(
            f"{origin} has {folds:,} fold(s), but needs 2 to {_MOST_FOLDS:,}. Check --folds."
        )
