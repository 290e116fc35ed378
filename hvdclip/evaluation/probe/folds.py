"""Predefined folds, such as ESC-50's, whose related clips must never be split."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from hvdclip.config.data import ReadConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.index.cache import digest_of
from hvdclip.data.sample import BadSample
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation.features.encoder import Encoder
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

    def __init__(
        self, encoder: Encoder, data: Dataset, spec: str, column: str | None, reading: ReadConfig
    ) -> None:
        roles = reading.roles() | {"label": (column or "fold",)}
        columns = [f"{role}={x}" for role, names in roles.items() for x in names or [""]]
        reading = replace(reading, columns=tuple(columns), csv_label_key=None, label_separator=None)
        try:
            _, self._table = encoder.open(spec, reading, "train")
        except UserError as error:
            if column is None:
                raise UserError(f"{NO_TEST_DATA}.") from None
            raise UserError(f"--folds {column}: {error}") from None
        info = self._table.info
        own, other = (x.columns.get("label") for x in (info, data.info))
        if not own or own == other or len(self._table) != len(data) or info.multi_label:
            raise UserError(
                f"--folds needs a table with a column of folds besides its labels, and {spec} is "
                f"read as: {data.info.layout}. Give such a table, or --test-data."
                if column
                else f"{NO_TEST_DATA}."
            )
        _check_count(len(set(info.classes) - info.unused_numbers), spec)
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
        names = saved.read_column(Path(file))
        if not isinstance(names, list):
            raise UserError(f"{file} gives some rows several folds, or none. Give each row one.")
        _check_count(len(set(names)), file)
        self._names, self.digest = names, digest_of(names)

    def of(self, work: SharedWork, ids: list[int]) -> list[str]:
        return [self._names[x] for x in ids]


def _check_count(folds: int, origin: str) -> None:
    if not 2 <= folds <= _MOST_FOLDS:
        raise UserError(
            f"{origin} has {folds:,} fold(s), but needs 2 to {_MOST_FOLDS:,}. Check --folds."
        )
