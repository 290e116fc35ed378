"""Tells bad luck, which is worth another try, from a crash loop, which is not."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection

from hvdclip.launcher.backends.base import Slot

_STRIKES = 3
_LONGEST_REST = 60


class Failures:
    def __init__(self) -> None:
        self.first_error: str | None = None
        self._blame_of_first = 0.0
        self._progress = 0
        self._strikes: dict[Slot, float] = {}
        """Since the job last got further than ever before."""
        self._in_a_row: Counter[Slot] = Counter()
        self._rests_until: dict[Slot, float] = {}
        self._unreachable: set[Slot] = set()

    def note_progress(self, progress: int) -> None:
        if progress > self._progress:
            self._progress, self.first_error = progress, None
            self._strikes.clear()

    def note(self, slot: Slot, *, served: bool, error: str, blame: float) -> None:
        """`served`: the job advanced while it was a member. `blame` is 1 for an error of its own,
        less for a kill, which may be anybody's, and 0 for a host that cannot be reached."""
        self._in_a_row[slot] = 0 if served else self._in_a_row[slot] + 1
        rest = 2 ** min(self._in_a_row[slot] - 2, 10) if self._in_a_row[slot] > 1 else 0
        self._rests_until[slot] = time.monotonic() + min(rest, _LONGEST_REST)
        self._strikes[slot] = self._strikes.get(slot, 0) + blame
        (self._unreachable.discard if blame else self._unreachable.add)(slot)
        if blame and (self.first_error is None or blame > self._blame_of_first):
            self.first_error, self._blame_of_first = error, blame

    def is_resting(self, slot: Slot) -> bool:
        return time.monotonic() < self._rests_until.get(slot, 0)

    def is_hopeless(self, slots: Collection[Slot], needed: int) -> bool:
        """One bad device among good ones is not: the job goes on, and tries it less and less."""
        strikes = [self._strikes.get(x, 0) for x in slots if x not in self._unreachable]
        out = sum(count >= _STRIKES for count in strikes)
        return out > 0 and (all(strikes) or len(slots) - out < needed)
