"""Shares numbered pieces of work among whichever workers there are."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from hvdclip.distributed import timeouts
from hvdclip.distributed.discovery import current_group
from hvdclip.distributed.group import Group
from hvdclip.elastic.data_outage import stop_or_regroup
from hvdclip.errors import DataUnavailable

Result = TypeVar("Result")

_PIECES_IN_A_MESSAGE = 16


class SharedWork:
    """Keeps finished pieces through resets, so that a lost worker costs only its unfinished one.

    After a reset every worker, a joiner too, runs the job's function again from its top and must
    make the same `map` calls; finished pieces then come back without being computed again.
    `pause` is a collective that lets workers join or leave between two rounds.
    """

    def __init__(self, pause: Callable[[], None] = lambda: None) -> None:
        self._pause = pause
        self._finished: dict[str, dict[int, Any]] = {}
        self._used: list[str] = []

    @property
    def group(self) -> Group:
        # Results outlive a reset, so none may come from a collective that a death cut short.
        return current_group(sums_gradients=True, confirms=True)

    def map(
        self,
        name: str,
        count: int,
        compute: Callable[[Sequence[int]], Iterable[Result]],
        *,
        slow: bool = False,
    ) -> list[Result]:
        """The results of pieces 0 to `count` - 1, on every worker. Every worker must call it.

        `compute` gets this worker's piece numbers at once, so that it can load ahead, and yields
        their results lazily and in order: anything that `trees` takes. It must call no collective,
        and a piece's result must not depend on who computes it. `name` is unique to the work.
        A `slow` piece may keep the others waiting for longer than a collective normally may.
        """
        group = self.group
        finished = self._sync(group, name)
        missing = [piece for piece in range(count) if piece not in finished]
        mine = missing[group.rank :: group.size]

        def compute_mine() -> Iterator[Result]:
            yield from compute(mine)

        results: Any = compute_mine()
        factor = timeouts.SLOW_WORK_FACTOR if slow else 1
        with contextlib.closing(results), timeouts.longer(factor):
            for turn in range(-(-len(missing) // group.size)):
                pieces, outage = mine[turn : turn + 1], None
                try:
                    finished.update({piece: next(results) for piece in pieces})
                except DataUnavailable as error:
                    pieces, outage = [], error
                self._exchange(group, finished, pieces, outage)
                self._pause()
        return [finished[piece] for piece in range(count)]

    def once(self, name: str, stage: Callable[[], Result]) -> Result:
        """Run a stage of the job, collectives and all, unless a worker already holds its result.

        Every worker must call it. The result is kept in place of the stage's pieces.
        """
        finished = self._sync(self.group, name)
        if not finished:
            start = len(self._used)
            finished[0] = stage()
            for inner in self._used[start:]:
                self.forget(inner)
        return finished[0]

    def forget(self, name: str | None = None) -> None:
        """Free the pieces of one `map`, or of all. A later reset would compute them again."""
        if name is None:
            self._finished.clear()
        else:
            self._finished.pop(name, None)

    def _sync(self, group: Group, name: str) -> dict[int, Any]:
        """Give every worker each piece that any of them holds."""
        self._used.append(name)
        finished = self._finished.setdefault(name, {})
        held = [set(x) for x in group.gather_values(list(finished), "shared.held")]
        uneven = sorted(set.union(*held) - set.intersection(*held))
        for start in range(0, len(uneven), _PIECES_IN_A_MESSAGE):
            owned = [
                piece
                for piece in uneven[start : start + _PIECES_IN_A_MESSAGE]
                if group.rank == next(rank for rank, x in enumerate(held) if piece in x)
            ]
            self._exchange(group, finished, owned)
        return finished

    def _exchange(
        self,
        group: Group,
        finished: dict[int, Any],
        pieces: Sequence[int],
        outage: DataUnavailable | None = None,
    ) -> None:
        mine = None if outage else {x: finished[x] for x in pieces}
        parts = group.gather_values(mine, "shared.pieces")
        for part in parts:
            finished.update(part or {})
        if any(part is None for part in parts):
            stop_or_regroup(group, outage)
