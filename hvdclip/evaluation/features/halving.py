"""Cuts the batches of an evaluation into smaller parts where memory runs out."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TypeVar

from hvdclip.errors import UserError
from hvdclip.models.memory import is_out_of_memory

log = logging.getLogger(__name__)

Part = TypeVar("Part")
Whole = TypeVar("Whole")


class RowLimit:
    """The most rows that are encoded at once. Halved, it stays so for later batches."""

    def __init__(self, rows: int) -> None:
        self._rows = rows

    def run(
        self,
        batches: Sequence[range],
        encode: Callable[[list[range]], Generator[Part, None, None]],
        join: Callable[[list[Part]], Whole],
    ) -> Iterator[Whole]:
        """Each batch's result, joined from those that `encode` yields for its parts."""
        done = 0
        while done < len(batches):
            cuts = [self._cut(batch) for batch in batches[done:]]
            try:
                with contextlib.closing(encode([x for cut in cuts for x in cut])) as parts:
                    for cut in cuts:
                        yield join(list(itertools.islice(parts, len(cut))))
                        done += 1
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self._halve(len(batches[done]))

    def _cut(self, batch: range) -> list[range]:
        return [batch[start : start + self._rows] for start in range(0, len(batch), self._rows)]

    def _halve(self, batch_size: int) -> None:
        if (failed := min(self._rows, batch_size)) == 1:
            raise UserError(
                "evaluation ran out of memory, even with one sample at a time. Free some of the "
                "device's memory, or lower --batch-size, which in training is --eval-batch-size."
            ) from None
        self._rows = -(-failed // 2)
        log.warning(
            "evaluation ran out of memory, and goes on with %d samples at a time.", self._rows
        )
