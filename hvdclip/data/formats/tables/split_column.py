"""Selects the rows of one split, in a table that has a column for them."""

from __future__ import annotations

from hvdclip.data.formats import splits
from hvdclip.data.formats.tables.jsonl import Rows
from hvdclip.data.index.stats import DatasetStats
from hvdclip.data.sample import BadSample
from hvdclip.errors import UserError

_COUNT, _OTHER = "split ", "other"


def in_split(rows: Rows, column: str | None, wanted: str | None, stats: DatasetStats) -> Rows:
    """Counts the rows of each split, and passes on those of the wanted one, or else all."""
    for number, row in rows:
        if column and not isinstance(row, BadSample):
            split = splits.split_of_row(str(row.get(column))) or _OTHER
            stats.counts[_COUNT + split] += 1
            if split == _OTHER:
                stats.details.setdefault("other_split", str(row.get(column))[:40])
            if wanted not in (None, split):
                continue
        yield number, row


def rows_by_split(stats: DatasetStats) -> dict[str, int]:
    counts = stats.counts.items()
    return {key.removeprefix(_COUNT): n for key, n in counts if key.startswith(_COUNT)}


def choose_split(
    stats: DatasetStats, wanted: str | None, path: str
) -> tuple[str | None, list[str]]:
    """The split to read, or None for all rows, and warnings. `stats` are those of all rows."""
    counts = rows_by_split(stats)
    if wanted is None or not counts:
        return None, []
    example = stats.details.get("other_split")
    other = f"{counts.get(_OTHER, 0):,} row(s) with a split such as {example!r}"
    if list(counts) == [_OTHER]:
        return None, [f"{path} has no row marked train, val or test, so all its {other} are read."]
    if (split := splits.chosen(counts, wanted)) is None:
        if len(counts) > 1:
            raise UserError(
                f"{path} has no {wanted} rows, only {', '.join(counts)}. Ask for one of those, or "
                "pass --columns split= to read every row."
            )
        (split,) = counts
        return split, [f"{path} has only {split} rows, which are read in place of {wanted} rows."]
    return split, [f"{path}: passed over {other}."] * (_OTHER in counts)
