"""Runs a function again after each change of workers."""

from __future__ import annotations

import functools
import logging
import re
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from hvdclip.distributed import timeouts
from hvdclip.distributed.discovery import current_group
from hvdclip.distributed.horovod.connections import connections
from hvdclip.distributed.horovod.names import HorovodInternalError, HostsUpdatedInterrupt
from hvdclip.distributed.timeouts import Stalled
from hvdclip.elastic import membership, stopping
from hvdclip.elastic.calls import call_log
from hvdclip.elastic.environment import starter
from hvdclip.elastic.lifecycle import Left, lifecycle
from hvdclip.elastic.position import position
from hvdclip.elastic.state import ElasticState
from hvdclip.errors import JobStop

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_MOST_STALLS_IN_A_ROW = 2
# A death causes one. So does a GPU or a network that NCCL cannot use, but then in every group.
_MOST_NCCL_ERRORS_AT_A_STEP = 5
_NCCL_ERROR = re.compile(r"(nccl|cuda)\w+ failed|NCCL async error")
_OWN_LOOP, _END = "a loop under elastic_run", "the end of the script"


class _CannotCatchUp(Left):
    exit_code = JobStop.exit_code


def elastic_run(function: Callable[..., Result]) -> Callable[..., Result]:
    """Use it in place of `hvd.elastic.run`, on a function whose first argument is the state.

    Survivors notice a death at once, a slow or dead joiner harms nobody, and the state is synced
    after every reset. Outside an elastic job the function runs once.
    """

    @functools.wraps(function)
    def run(state: ElasticState, *args: Any, **kwargs: Any) -> Result:
        with lifecycle.in_call():
            membership.begin_work()
            return _run_own_loop(state, lambda _: function(state, *args, **kwargs))

    return run


def run_with_shared_result(
    state: ElasticState, function: Callable[..., Result], kind: str
) -> Result:
    """The body of `job.run_call`."""
    if call_log.current is not None:
        return _run_within_a_call(state, function)

    def attempt() -> Result:
        if (ended := call_log.catch_up(kind)) is not None:
            return ended.replay()
        call_log.warn_of_lost_rank0(kind)
        state.sync()
        return function(state)

    with call_log.recording(kind) as call:
        result = call.result = _retry_after_resets(state, attempt)
    return result


def meet_at_the_end() -> bool:
    """Every worker must call it, after its script. It serves those behind until all have come.

    False if the rank 0 of the last call was lost on its way here, with whatever it alone does.
    """

    def attempt() -> bool:
        call_log.catch_up(_END)
        return call_log.saw_rank0

    with lifecycle.in_call():
        membership.replace_broken_group()
        membership.begin_work()
        return _retry_after_resets(ElasticState(), attempt)


def _run_own_loop(state: ElasticState, function: Callable[..., Result]) -> Result:
    """What such a loop yields is the state itself, so nobody can be spared it."""
    if call_log.current is not None:
        return _run_within_a_call(state, function)
    results: list[Result] = []

    def attempt() -> Result:
        if (ended := call_log.catch_up(_OWN_LOOP)) is not None:
            ended.replay()
            if not results:
                raise _CannotCatchUp(f"this worker leaves, as the others are past {_OWN_LOOP}.")
            return results[-1]
        call_log.warn_of_lost_rank0(_OWN_LOOP)
        state.sync()
        results.append(function(state))
        if starter().is_launcher:  # So that if any gets past the loop, all have a result.
            with timeouts.longer(timeouts.SLOW_WORK_FACTOR):
                current_group().gather_integers([0], "calls.loop_ended")
        return results[-1]

    with call_log.recording(_OWN_LOOP):
        return _retry_after_resets(state, attempt)


def _run_within_a_call(state: ElasticState, function: Callable[..., Result]) -> Result:
    """A reset is the outer call's to handle, since that is where a joiner arrives."""
    state.sync()
    return function(state)


def _retry_after_resets(state: ElasticState, attempt: Callable[[], Result]) -> Result:
    stalls, nccl_errors = 0, Counter[tuple[int, int]]()
    while True:
        try:
            return attempt()
        except HostsUpdatedInterrupt:
            lifecycle.failed_at, stalls = None, 0
            membership.regroup()
        except (HorovodInternalError, Stalled) as error:
            stalls = stalls + 1 if isinstance(error, Stalled) else 0
            _raise_unless_survivable(error, stalls)
            _count_nccl_error(error, nccl_errors)
            lifecycle.failed_at = time.time()
            log.debug("lost a worker: %s", error)
            connections.cut()
            try:
                membership.regroup()
            finally:
                # Only now: until Horovod has stopped, NCCL may write to memory that this frees.
                state.restore()
        state.on_reset()


def _count_nccl_error(error: Exception, counts: Counter[tuple[int, int]]) -> None:
    step = position.step, position.updates
    counts[step] += bool(_NCCL_ERROR.search(str(error)))
    if counts[step] > _MOST_NCCL_ERRORS_AT_A_STEP:
        raise RuntimeError(
            f"NCCL keeps failing: {error}. Run `NCCL_DEBUG=INFO hvdclip doctor` here."
        ) from None


def _raise_unless_survivable(error: Exception, stalls: int) -> None:
    # A worker that is alive but stuck never comes to the next group, unless a launcher kills it.
    if stalls > (_MOST_STALLS_IN_A_ROW if starter().is_launcher else 0):
        connections.cut()  # Or Horovod's shutdown would wait for a frozen worker.
        raise error
    if starter().is_elastic:
        return
    if not lifecycle.is_managed:
        raise error
    stopping.follow_the_job()
    raise JobStop(
        "lost contact with another worker. The same command continues from the last checkpoint; "
        "under `hvdclip launch` the job would have gone on."
    )
