"""Keeps features in memory while several tasks need the same ones."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from hvdclip.evaluation.features.table import Parcel

_MOST_BYTES = 1 << 31


class HeldFeatures:
    """A hit skips collectives. So it holds nothing outside `holding`, which a reset leaves on all
    workers, and decides only by sizes, which all of them share."""

    def __init__(self) -> None:
        self._parcels: dict[str, Parcel] = {}
        self._room = 0

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Every worker must enter it."""
        self._room = _MOST_BYTES
        try:
            yield
        finally:
            self._parcels, self._room = {}, 0

    def get(self, key: str, compute: Callable[[], Parcel]) -> Parcel:
        if key in self._parcels:
            return self._parcels[key]
        parcel = compute()
        if (size := sum(x.nbytes for x in parcel.values())) < self._room:
            self._parcels[key], self._room = parcel, self._room - size
        return parcel
