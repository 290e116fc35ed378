"""What the choices of roles for a table of files and for one of texts have in common."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from hvdclip.data.formats import splits
from hvdclip.data.formats.tables import names
from hvdclip.data.formats.tables.columns import Labels
from hvdclip.data.formats.tables.head import Head, Roles, flags_for

_JOINERS = ",;|"


class Choice:
    """The user's flags come first, then the names of the columns, and last their order."""

    def __init__(self, head: Head, roles: Roles, label_separator: str | None = None) -> None:
        self.head, self._label_separator = head, label_separator
        self.given = {role: [head.given(role, x) for x in given] for role, given in roles.items()}
        self.warnings: list[str] = []
        taken = Counter(column for columns in self.given.values() for column in columns)
        self.free = [column for column in head.columns if column not in taken]
        self.split = self.take("split", self._splits())

    def take(self, role: str, found: Iterable[str | None]) -> str | None:
        """The user's column for a role, or else the first of `found` that has no other."""
        return next(iter(self.take_all(role, found, 1)), None)

    def take_all(
        self, role: str, found: Iterable[str | None], most: int | None = None
    ) -> list[str]:
        if role in self.given:
            return self.given[role]
        columns = [x for x in dict.fromkeys(found) if x is not None and x in self.free][:most]
        self.free = [x for x in self.free if x not in columns]
        return columns

    def named(self, usual: Iterable[str]) -> list[str]:
        """The free columns with these plain names, in the order of the names."""
        return [x for name in usual for x in self.free if names.plain(x) == name]

    def texts(self) -> list[str]:
        """The free columns that are not ids, metadata or numbers."""
        found = [x for x in self.free if not names.is_id(x) and not names.is_metadata(x)]
        return [x for x in found if not self.head.holds_numbers(x)]

    def first_named(self, role: str, usual: Iterable[str]) -> str | None:
        found = None if role in self.given else self.head.find(usual, self.free)
        return self.take(role, [found])

    def warn(self, text: str) -> None:
        self.warnings.append(f"{self.head.path}: {text}")

    def warn_of_unused(self, kind: str, *roles: str) -> None:
        if unused := {role: self.given[role] for role in roles if self.given.get(role)}:
            self.warn(f"{flags_for(unused)} does not apply to {kind}.")

    def labels(self, column: str | None) -> Labels | None:
        if column is None:
            if self._label_separator:
                self.warn("--label-separator does not apply, since no column holds labels.")
            return None
        separator = self._label_separator or self._joiner(column)
        return Labels(column=column, separator=separator, has_names=column in self.head.class_names)

    def _joiner(self, column: str) -> str | None:
        """A label may hold a comma, as "tench, Tinca tinca" does, but its parts do not recur."""
        cells = {x for x in self.head.cells[column] if not x.startswith("[")}
        for joiner in _JOINERS + " " * (names.plain(column) == "tags"):
            joined = [x for x in cells if joiner in x]
            parts = Counter(part.strip() for x in cells for part in set(x.split(joiner)))
            shared = [x for x in joined if any(parts[part.strip()] > 1 for part in x.split(joiner))]
            is_likely = 2 * len(shared) > len(joined)
            is_tight = joiner != " " and joined and not any(f"{joiner} " in x for x in joined)
            if is_likely and is_tight and names.plain(column) in ("labels", "tags"):
                return joiner
            if is_likely or is_tight:
                self.warn(
                    f"{min(joined)!r} is read as one label. If it is several, pass "
                    f"--label-separator '{joiner}'."
                )
        return None

    def _splits(self) -> Iterable[str]:
        """A column named `split` need not begin with a split that we know. The others must."""
        for column in self.named(names.SPLITS):
            name = names.plain(column)
            # A `dataset` such as coco_val2017 says where a row is from.
            split_of = splits.split_of if name == "dataset" else splits.split_of_row
            if name == "split" or all(map(split_of, self.head.cells[column] or "?")):
                yield column
