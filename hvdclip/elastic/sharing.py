"""Shares numbered pieces of work among whichever workers there are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from hvdclip.distributed.discovery import current_group
from hvdclip.distributed.group import Group

Result = TypeVar("Result")


class SharedWork:
    """Keeps finished pieces through resets, so that a lost worker costs only its unfinished one.

    After a reset every worker, a joiner too, runs the job's function again from its top and must
    make the same `map` calls; finished pieces then come back without being computed again.
    `pause` is a collective that lets workers join or leave between two rounds.
    """

    def __init__(self, pause: Callable[[], None] = lambda: None) -> None:
        self._pause = pause
        self._finished: dict[str, dict[int, Any]] = {}

    @property
    def group(self) -> Group:
        return current_group(sums_gradients=True)

    def map(
        self, name: str, count: int, compute: Callable[[Sequence[int]], Iterable[Result]]
    ) -> list[Result]:
        """The results of pieces 0 to `count` - 1, on every worker. Every worker must call it.

        `compute` gets this worker's piece numbers at once, so that it can load ahead, and yields
        their results lazily and in order: anything that `trees` takes. It must call no collective,
        and a piece's result must not depend on who computes it. `name` is unique to the work.
        """
        group = self.group
        finished = self._finished.setdefault(name, {})
        self._level(group, finished)
        missing = [piece for piece in range(count) if piece not in finished]
        mine = missing[group.rank :: group.size]
        results = iter(compute(mine)) if mine else iter(())
        for turn in range(-(-len(missing) // group.size)):
            if turn < len(mine):
                finished[mine[turn]] = next(results)
            self._exchange(group, finished, mine[turn : turn + 1])
            self._pause()
        return [finished[piece] for piece in range(count)]

    def forget(self, name: str | None = None) -> None:
        """Free the pieces of one `map`, or of all. A later reset would compute them again."""
        if name is None:
            self._finished.clear()
        else:
            self._finished.pop(name, None)

    def _level(self, group: Group, finished: dict[int, Any]) -> None:
        """Give every worker each piece that any of them holds."""
        held = [set(x) for x in group.gather_values(list(finished), "shared.held")]
        uneven = sorted(set.union(*held) - set.intersection(*held))
        for start in range(0, len(uneven), 16):
            owned = [
                piece
                for piece in uneven[start : start + 16]
                if group.rank == next(rank for rank, x in enumerate(held) if piece in x)
            ]
            self._exchange(group, finished, owned)

    def _exchange(self, group: Group, finished: dict[int, Any], pieces: Sequence[int]) -> None:
        for part in group.gather_values({x: finished[x] for x in pieces}, "shared.pieces"):
            finished.update(part)
