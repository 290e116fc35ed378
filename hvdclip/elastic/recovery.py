"""Runs a function again after each change of workers."""

from __future__ import annotations

import functools
import gc
import logging
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from hvdclip.distributed.horovod.names import HorovodInternalError, HostsUpdatedInterrupt
from hvdclip.distributed.timeouts import Stalled
from hvdclip.elastic import environment, membership, stopping
from hvdclip.elastic.notices import notices
from hvdclip.elastic.sharing import SharedWork
from hvdclip.elastic.state import ElasticState, PickleFreeState
from hvdclip.errors import JobStop

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_MOST_STALLS_IN_A_ROW = 2
# A death causes one. So does a GPU or a network that NCCL cannot use, but then in every group.
_MOST_NCCL_ERRORS_AT_A_STEP = 5
_NCCL_ERROR = re.compile(r"(nccl|cuda)\w+ failed|NCCL async error")


@dataclass(frozen=True)
class Reset:
    """Why and when this worker last left a group."""

    failure: bool
    time: float


last_reset: Reset | None = None


def elastic_run(function: Callable[..., Result]) -> Callable[..., Result]:
    """Use it in place of `hvd.elastic.run`, on a function whose first argument is the state.

    Survivors notice a death at once, a slow or dead joiner harms nobody, and the state is synced
    after every reset. Outside an elastic job the function runs once.
    """

    @functools.wraps(function)
    def run(state: ElasticState, *args: Any, **kwargs: Any) -> Result:
        global last_reset
        membership.init()
        stalls, nccl_errors = 0, Counter[tuple[int, int]]()
        while True:
            try:
                state.sync()
                return function(state, *args, **kwargs)
            except HostsUpdatedInterrupt:
                last_reset, stalls = Reset(False, time.time()), 0
                membership.regroup()
            except (HorovodInternalError, Stalled) as error:
                stalls = stalls + 1 if isinstance(error, Stalled) else 0
                _raise_unless_survivable(error, stalls)
                step = notices.step, notices.updates
                nccl_errors[step] += bool(_NCCL_ERROR.search(str(error)))
                if nccl_errors[step] > _MOST_NCCL_ERRORS_AT_A_STEP:
                    raise RuntimeError(
                        f"NCCL keeps failing: {error}. Run `NCCL_DEBUG=INFO hvdclip doctor` here."
                    ) from None
                last_reset = Reset(True, time.time())
                log.debug("lost a worker: %s", error)
                notices.connections.cut()
                try:
                    membership.regroup()
                finally:
                    # Only now: until Horovod has stopped, NCCL may write to memory that this frees.
                    state.restore()
            state.on_reset()

    return run


def _raise_unless_survivable(error: Exception, stalls: int) -> None:
    # A worker that is alive but stuck never comes to the next group, unless a launcher kills it.
    if stalls > (_MOST_STALLS_IN_A_ROW if environment.starter() == "launcher" else 0):
        notices.connections.cut()  # Or Horovod's shutdown would wait for a frozen worker.
        raise error
    if environment.is_elastic():
        return
    if not notices.catches_signals:  # A user's own program.
        raise error
    if environment.starter() == "gloo":
        stopping.follow_the_job()
    raise JobStop(
        "lost contact with another worker. The same command continues from the last checkpoint; "
        "under `hvdclip launch` the job would have gone on."
    )


def join() -> None:
    """Join the job as one of hvdclip's own commands, once all slow set-up is done."""
    # What has been imported and built lives as long as the process; collecting need not visit it.
    gc.freeze()
    gc.set_threshold(2000)
    membership.init()


def run_shared(job: Callable[[SharedWork], Result]) -> Result:
    """Join the job, and call `job` again after each reset until it returns."""
    join()
    state = PickleFreeState()

    def end_round() -> None:
        state.cursor.advance()
        state.commit()

    work = SharedWork(end_round)
    return elastic_run(lambda _: job(work))(state)
