"""Keeps workers in the same call of a program that makes several.

A replacement runs the program from its top, and a death at the end of one call can leave some
survivors in it while others are in the next. So before each attempt the workers compare which call
they are in. One that is behind takes that call's result from one that is ahead.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from hvdclip.distributed import timeouts
from hvdclip.distributed.discovery import current_group
from hvdclip.distributed.group import Group
from hvdclip.elastic import environment
from hvdclip.elastic.position import position
from hvdclip.elastic.values import independent_copy
from hvdclip.errors import JobStop, UserError

log = logging.getLogger(__name__)


@dataclass
class Call:
    kind: str
    """What it is, for messages. Workers that are at one number must agree on it."""
    result: Any = None
    error: str | None = None
    is_mistake: bool = False
    saw_rank0: bool = False
    """This worker left the call as rank 0, or has since met the one that did."""

    def replay(self) -> Any:
        """End as this call did on the worker that it came from."""
        if self.error is None:
            return self.result
        if self.is_mistake:
            raise UserError(self.error)
        raise JobStop(
            f"{self.kind} failed on another worker ({self.error}), whose script went on all the "
            "same. Let such an error end the script, so that the worker is replaced."
        )


class CallLog:
    def __init__(self) -> None:
        self._ended: dict[int, Call] = {}
        self.current: Call | None = None

    @property
    def saw_rank0(self) -> bool:
        """Once all are in one call, False means that the rank 0 of the call before never came."""
        last = self._ended.get(position.call - 1)
        return last is None or last.saw_rank0 or last.error is not None

    @contextlib.contextmanager
    def recording(self, kind: str) -> Iterator[Call]:
        """Around all attempts at one call. The block sets its `result`."""
        call = self.current = Call(kind)
        position.stopped_at = None
        try:
            yield call
            call.saw_rank0 = environment.announced_rank() == 0
        except BaseException as error:
            call.is_mistake = isinstance(error, UserError)
            call.error = str(error) if call.is_mistake else repr(error)
            # Or the launcher would take a worker that leaves for one that has finished the call.
            position.stopped_at = None if call.is_mistake else position.progress
            raise
        finally:
            if environment.is_elastic():  # In any other job, nobody can fall behind.
                call.result = independent_copy(call.result)
                self._ended[position.call] = call
            self.current = None
            position.step = 0  # First, or the heartbeat could report it as a step of the next call.
            if environment.starter().uses_horovod:
                position.call += 1

    def catch_up(self, kind: str) -> Call | None:
        """Every worker must call it. None once all are in this call; else how it ended for others.

        Those that are ahead wait in here until the rest have come to their call.
        """
        group = current_group()
        while group.size > 1:
            # Between two calls a worker runs the script's own code, which may be slow.
            with timeouts.longer(timeouts.SLOW_WORK_FACTOR if position.call else 1):
                places = group.gather_values((position.call, kind, self.saw_rank0), "calls.places")
            earliest = min(number for number, *_ in places)
            kinds = {theirs for number, theirs, _ in places if number == earliest}
            ahead = [rank for rank, (number, *_) in enumerate(places) if number > earliest]
            ended = self._hand_over(group, earliest, ahead[0]) if ahead else None
            _require_one_kind(earliest, kinds | {ended.kind} if ended else kinds)
            if not ahead and any(saw for *_, saw in places):
                self._note_rank0()
            if position.call == earliest:
                return ended
        return None

    def warn_of_lost_rank0(self, kind: str) -> None:
        """Once all are in this call."""
        if not self.saw_rank0 and environment.speaks_for_the_job():
            log.warning(
                f"rank 0 was lost between two calls. If the script gives it work of its own just "
                f"before {kind}, that may not have been done."
            )
        self._note_rank0()

    def _note_rank0(self) -> None:
        if (last := self._ended.get(position.call - 1)) is not None:
            last.saw_rank0 = True

    def _hand_over(self, group: Group, number: int, source: int) -> Call:
        mine = asdict(self._ended[number]) if group.rank == source else None
        received: Any = group.gather_values(mine, "calls.result")[source]
        return Call(**received)


def _require_one_kind(number: int, kinds: set[str]) -> None:
    if len(kinds) > 1:
        first, second, *_ = sorted(kinds)
        raise UserError(
            f"the workers differ in their call number {number + 1} to hvdclip: some came to "
            f"{first} and others to {second}. Every worker must make the same calls in the same "
            "order, so put none under a condition on the rank or on a file."
        )


call_log = CallLog()
