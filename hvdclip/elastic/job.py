"""Makes this process a worker of a job, for one call of the Python interface or for good.

It imports torch only once a call joins the job, so that the heartbeat can start before that.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import logging
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from hvdclip.elastic import environment, heartbeat, srun, stopping
from hvdclip.elastic.environment import starter
from hvdclip.elastic.lifecycle import Left, Request, exit_for, lifecycle
from hvdclip.errors import Interrupted, JobStop, UserError

if TYPE_CHECKING:
    from hvdclip.elastic.sharing import SharedWork

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_GC_THRESHOLD = 2000
_FROZEN_BY_PYTHON = 1000  # Some versions start with a few hundred frozen objects of their own.


@dataclass
class _OpenCall:
    kind: str | None
    thread: threading.Thread = field(default_factory=threading.current_thread)
    may_freeze: bool = field(default_factory=lambda: gc.get_freeze_count() < _FROZEN_BY_PYTHON)
    """Not if the program has frozen objects itself, since ours could not be thawed apart."""


_open_calls: list[_OpenCall] = []
_for_good = contextlib.ExitStack()


@contextlib.contextmanager
def as_worker(kind: str | None = None) -> Iterator[None]:
    """Around one call such as `hvdclip.train`, its set-up included. `kind` names it in messages.

    It leaves a lone process as it found it. In a job, Horovod stays up for the next call. A stop by
    a signal comes out, after the save, as KeyboardInterrupt or SystemExit(143). Within a command or
    another such block it changes nothing.
    """
    if _open_calls:
        if _open_calls[0].thread is not threading.current_thread():
            raise UserError("another thread is in a call to hvdclip. Make one call at a time.")
        _open_calls[0].kind = _open_calls[0].kind or kind
        yield
        return
    with _stops_for_a_caller(), _worker(), _call(kind), refusing_early_exit():
        yield


def become_worker(*, is_one_call: bool) -> None:
    """For the rest of this process: a command, which `is_one_call`, or a script that makes calls.

    The caller passes a `JobStop` on to `stopping.announce`.
    """
    atexit.register(_for_good.close)
    _for_good.enter_context(_worker())
    if is_one_call:
        _for_good.enter_context(_call(None))


@contextlib.contextmanager
def refusing_early_exit() -> Iterator[None]:
    """An exit with 0 from the middle of the work would look like success."""
    try:
        yield
    except SystemExit as early:
        if early.code:
            raise
        raise RuntimeError("something called exit() before the work was done") from early


def join() -> None:
    """Within `as_worker`, once all slow set-up is done. `run_call` does it if the caller has not.

    Every worker must call it.
    """
    from hvdclip.elastic import membership

    if _open_calls:
        if _open_calls[0].may_freeze:
            gc.freeze()  # The collector need not visit what has been imported and built.
        gc.set_threshold(_GC_THRESHOLD)
    membership.replace_broken_group()
    membership.begin_work()


def run_call(state: Any, function: Callable[[Any], Result]) -> Result:
    """Like `elastic_run(function)(state)`, in a program that may make several calls.

    Every worker must call it. One that finds the others past this call returns their result, and
    neither runs `function` nor syncs `state`. So the result must be a plain, JSON-like value.
    """
    return _run_call(state, function, _kind_of(function))


def run_shared(job: Callable[[SharedWork], Result]) -> Result:
    """`run_call` for a `job` that is called again after each reset, and keeps its finished work."""
    from hvdclip.elastic.sharing import SharedWork
    from hvdclip.elastic.state import PickleFreeState

    state = PickleFreeState()

    def end_round() -> None:
        state.cursor.advance()
        state.commit()

    work = SharedWork(end_round)
    return _run_call(state, lambda _: job(work), _kind_of(job))


def _run_call(state: Any, function: Callable[[Any], Result], kind: str) -> Result:
    from hvdclip.elastic import recovery

    with lifecycle.in_call():
        join()
        return recovery.run_with_shared_result(state, function, kind)


def _kind_of(function: Callable[..., Any]) -> str:
    given = _open_calls[0].kind if _open_calls else None
    return given or getattr(function, "__qualname__", type(function).__qualname__)


@contextlib.contextmanager
def _worker() -> Iterator[None]:
    heartbeat.start()
    with lifecycle.managed(), _environment():
        srun.connect_tasks()
        environment.refuse_unconnected_copies()
        yield


@contextlib.contextmanager
def _environment() -> Iterator[None]:
    """In a job the variables stay, since Horovod does."""
    before = set(os.environ)
    # Some versions of transformers read this once, on import. See `models.remote_code`.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    # Horovod logs each lost worker as an uncaught exception. We report it ourselves.
    os.environ.setdefault("HOROVOD_LOG_LEVEL", "fatal" if starter().is_elastic else "warning")
    try:
        yield
    finally:
        if not starter().uses_horovod:
            for name in os.environ.keys() - before:
                del os.environ[name]


@contextlib.contextmanager
def _call(kind: str | None) -> Iterator[None]:
    call, threshold = _OpenCall(kind), gc.get_threshold()
    _open_calls.append(call)
    try:
        with lifecycle.in_call():
            yield
    finally:
        _open_calls.clear()
        gc.set_threshold(*threshold)
        if call.may_freeze:
            gc.unfreeze()


@contextlib.contextmanager
def _stops_for_a_caller() -> Iterator[None]:
    """Under the script runner, that announces a stop, and finds it as the exception's cause."""
    is_outermost = not lifecycle.is_managed
    try:
        stopping.withdraw_stop()
        yield
        if lifecycle.must_stop:  # It came after the last step boundary, and must not be lost.
            raise Left("stopped by a signal, after the work was done.")
    except JobStop as stop:
        if is_outermost:
            stopping.stop_the_others(stop)
        if not isinstance(stop, Interrupted) or stop.exit_code != Interrupted.exit_code:
            raise
        if is_outermost and (isinstance(stop, Left) or environment.speaks_for_the_job()):
            log.warning("%s", stop)
        raise exit_for(lifecycle.last_signal) from stop
    finally:
        if is_outermost:
            lifecycle.last_signal = None
            lifecycle.withdraw(Request.LEAVE, Request.STOP)
