"""Catches wrong arithmetic: workers compute each other's micro-batches again, and compare bits.

Each worker checks one micro-batch of the rank before it, which takes no longer than if all waited
for one check. Where two differ, the next rank decides.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from hvdclip.distributed.group import Group
from hvdclip.elastic.data_outage import stop_or_regroup
from hvdclip.errors import DataUnavailable


class Disagreement(Exception):
    """Raised on all workers alike, before any weight has moved."""

    def __init__(self, faulty: Collection[int], suspects: Collection[int], every: int) -> None:
        """`faulty` are the ranks that were outvoted, and `suspects` all that differed."""
        super().__init__(f"ranks {sorted(suspects)} computed different numbers")
        self.faulty, self.suspects, self.every = sorted(faulty), sorted(suspects), every


class CrossCheck:
    def __init__(self, every: int) -> None:
        self._every, self._group_is_new = every, True

    def reset(self) -> None:
        """A new group is checked in its first step, so a faulty joiner spoils none."""
        self._group_is_new = True

    def choose(self, step: int, starts_of: Mapping[int, Sequence[int]]) -> dict[int, int]:
        """By rank, the micro-batch to check in the update after `step` finished ones, if any."""
        if not self._every or not (self._group_is_new or (step + 1) % self._every == 0):
            return {}
        return {rank: x[step // self._every % len(x)] for rank, x in starts_of.items()}

    def run(
        self,
        group: Group,
        chosen: Mapping[int, int],
        own: Callable[[int], int],
        anew: Callable[[int], int],
    ) -> None:
        """Every worker must call it. The functions give a micro-batch's checksum from its first
        row: as this worker computed it for the step, and by computing it now."""
        mine = own(chosen[group.rank]) if group.rank in chosen else 0
        first = [x for (x,) in group.gather_integers([mine], "check.own")]
        second = _opinions(group, chosen, 1, anew)
        if not (disputed := {rank: x for rank, x in chosen.items() if first[rank] != second[rank]}):
            self._group_is_new = False
            return
        suspects, faulty = {(x + k) % group.size for x in disputed for k in (0, 1)}, set()
        if group.size > 2:
            third = _opinions(group, disputed, 2, anew)
            faulty = {x for x in disputed if third[x] == second[x]}
            faulty |= {(x + 1) % group.size for x in disputed if third[x] == first[x]}
        raise Disagreement(faulty, suspects, self._every)


def _opinions(
    group: Group, chosen: Mapping[int, int], shift: int, anew: Callable[[int], int]
) -> dict[int, int]:
    """By a micro-batch's owner, its checksum on the worker that is `shift` ranks further."""
    owner, found, outage = (group.rank - shift) % group.size, 0, None
    try:
        found = anew(chosen[owner]) if owner in chosen else 0
    except DataUnavailable as error:
        outage = error
    answers = group.gather_integers([found, outage is not None], "check.anew")
    if any(failed for _, failed in answers):
        stop_or_regroup(group, outage)
    return {rank: answers[(rank + shift) % group.size][0] for rank in chosen}
