"""Ends a job of many workers with one copy of its message."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time

from hvdclip.elastic import environment, store
from hvdclip.elastic.environment import starter
from hvdclip.elastic.lifecycle import Left, lifecycle
from hvdclip.errors import JobStop

SCOPE = "hvdclip_stop"


class _Followed(JobStop):
    """Another worker has stopped the job and given the reason."""


def announce(stop: JobStop) -> int:
    """Tell the user and the other workers, and return this worker's exit code."""
    message = f"hvdclip: {stop}"
    if isinstance(stop, _Followed):
        return stop.exit_code
    try:
        alone = environment.announced_size() == 1 and not starter().is_launcher
        if alone or isinstance(stop, Left | store.DriverLost):
            _say(message)
        elif starter().is_launcher:
            store.put(SCOPE, os.environ["HOROVOD_HOSTNAME"], json.dumps([stop.exit_code, message]))
        elif starter().stops_through_the_store:
            _put_exit_code(stop.exit_code)
            _say_once_through_the_store(message)
        else:
            _say_once_by_rank(message, stop.exit_code)
    except store.DriverLost:
        _say(message)
    return stop.exit_code


def stop_the_others(stop: JobStop) -> None:
    """For a stop that is raised to a library's caller, who shows it."""
    is_of_the_job = not isinstance(stop, _Followed | Left | store.DriverLost)
    if is_of_the_job and starter().stops_through_the_store:
        with contextlib.suppress(store.DriverLost):
            store.put(SCOPE, f"raised.{store.own_name()}", "yes")
            _put_exit_code(stop.exit_code)


def withdraw_stop() -> None:
    """If this worker's caller has caught its stop and makes another call, the job goes on."""
    if job_has_stopped() and store.get(SCOPE, f"raised.{store.own_name()}"):
        store.put(SCOPE, f"raised.{store.own_name()}", "")
        store.put(SCOPE, "exit_code", "")


def announce_finish() -> int:
    """The launcher takes nothing else for success, since any library can make a worker exit 0."""
    if starter().is_launcher:
        with contextlib.suppress(store.DriverLost):
            store.put(SCOPE, os.environ["HOROVOD_HOSTNAME"], json.dumps([0, ""]))
    return 0


def job_has_stopped() -> bool:
    return _exit_code_of_job() is not None


def follow_the_job() -> None:
    """Raise if a worker has stopped the job, which horovodrun would take for a mere lost host."""
    if (code := _exit_code_of_job()) is not None:
        stop = _Followed("another worker has stopped the job.")
        stop.exit_code = code
        raise stop


def _exit_code_of_job() -> int | None:
    with contextlib.suppress(store.DriverLost):
        if starter().stops_through_the_store and (code := store.get(SCOPE, "exit_code")):
            return int(code)
    return None


def _say(message: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        print(message, file=sys.stderr, flush=True)


def _put_exit_code(exit_code: int) -> None:
    # What stops a joiner before its first step may be wrong with its host alone.
    if lifecycle.is_member or not starter().is_elastic:
        store.put(SCOPE, "exit_code", str(exit_code))


def _say_once_through_the_store(message: str) -> None:
    if store.get(SCOPE, "speaker") is None:
        # The store has no compare-and-set, so the last claim to arrive within a moment wins.
        store.put(SCOPE, "speaker", store.own_name())
        time.sleep(0.5)
        if store.get(SCOPE, "speaker") in (store.own_name(), None):
            _say(message)
            store.put(SCOPE, "said", "yes")
    # The first worker to exit takes the others along, perhaps before one has spoken.
    deadline = time.monotonic() + 3
    while store.get(SCOPE, "said") is None and time.monotonic() < deadline:
        time.sleep(0.05)


def _say_once_by_rank(message: str, exit_code: int) -> None:
    """mpirun and its like end all ranks with the first, so later ranks just hold back."""
    rank = environment.announced_rank()
    if rank > 0:
        time.sleep((3 if lifecycle.is_member else 15) + min(rank, 20) / 2)
    _say(message)
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized():
        mpi.COMM_WORLD.Abort(exit_code)
