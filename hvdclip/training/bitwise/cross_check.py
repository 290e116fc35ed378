"""Catches wrong arithmetic: workers compute each other's micro-batches again, and compare bits.

Each worker checks one micro-batch of the rank before it, which takes no longer than if all waited
for one check. Where two differ, the next rank decides.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hvdclip.distributed.group import Group
from hvdclip.elastic.data_outage import stop_or_regroup
from hvdclip.errors import DataUnavailable


class Checksums(NamedTuple):
    """Of one micro-batch on one worker."""

    samples: int = 0
    """Of the ids of those that were usable."""
    results: int = 0


@dataclass(eq=False)
class Disagreement(Exception):
    """Raised on all workers alike, before any weight has moved."""

    faulty: list[int]
    """The ranks that were outvoted."""
    suspects: list[int]
    """All that differed from another."""
    samples_differ: bool
    every: int


class CrossCheck:
    def __init__(self, every: int) -> None:
        self._every, self._group_is_new = every, True

    @property
    def is_on(self) -> bool:
        return self._every > 0

    def reset(self) -> None:
        """A new group is checked in its first step, so a faulty joiner spoils none."""
        self._group_is_new = True

    def choose(
        self, step: int, starts_of: Mapping[int, Sequence[int]], doubted: Collection[int]
    ) -> dict[int, int]:
        """By rank, the micro-batch to check in the update after `step` finished ones, if any.

        Micro-batches go by their first rows. Those that are `doubted` come first, in any step.
        """
        if not (self.is_on and (doubted or self._group_is_new or (step + 1) % self._every == 0)):
            return {}
        return {
            rank: next((x for x in own if x in doubted), own[step // self._every % len(own)])
            for rank, own in starts_of.items()
        }

    def run(
        self,
        group: Group,
        chosen: Mapping[int, int],
        own: Callable[[int], Checksums],
        anew: Callable[[int], Checksums],
    ) -> None:
        """Every worker must call it. The functions take a micro-batch's first row. One gives what
        this worker found in the step, and the other computes it now."""
        mine = own(chosen[group.rank]) if group.rank in chosen else Checksums()
        first = [Checksums(*x) for x in group.gather_integers(mine, "check.own")]
        second = _opinions(group, chosen, 1, anew)
        if not (disputed := {rank: x for rank, x in chosen.items() if first[rank] != second[rank]}):
            self._group_is_new = False
            return
        suspects, faulty = {(x + k) % group.size for x in disputed for k in (0, 1)}, set()
        if group.size > 2:
            third = _opinions(group, disputed, 2, anew)
            faulty = {x for x in disputed if third[x] == second[x]}
            faulty |= {(x + 1) % group.size for x in disputed if third[x] == first[x]}
        samples_differ = any(first[x].samples != second[x].samples for x in disputed)
        raise Disagreement(sorted(faulty), sorted(suspects), samples_differ, self._every)


def _opinions(
    group: Group, chosen: Mapping[int, int], shift: int, anew: Callable[[int], Checksums]
) -> dict[int, Checksums]:
    """By a micro-batch's owner, what the worker finds that is `shift` ranks further."""
    owner, found, outage = (group.rank - shift) % group.size, Checksums(), None
    try:
        found = anew(chosen[owner]) if owner in chosen else found
    except DataUnavailable as error:
        outage = error
    answers = group.gather_integers([outage is not None, *found], "check.anew")
    if any(failed for failed, *_ in answers):
        stop_or_regroup(group, outage)
    return {rank: Checksums(*answers[(rank + shift) % group.size][1:]) for rank in chosen}
