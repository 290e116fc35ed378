"""The life of a loader process."""

from __future__ import annotations

import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from queue import SimpleQueue
from typing import Any

from hvdclip.data.forks.packing import Packed, SegmentWriter
from hvdclip.data.io.processes import result_or_error
from hvdclip.elastic.lifecycle import Request, lifecycle
from hvdclip.errors import UserError
from hvdclip.orphans import signal_when_orphaned

# A scheduler signals every process of a job. The worker decides when to stop, and needs its
# loaders until then.
_IGNORED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class Call:
    """A segment's descriptor follows it. Each is answered, in their order."""

    number: int
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Cancel:
    number: int


@dataclass(frozen=True)
class Stopping:
    """Whether the job must stop, in which case a loader no longer waits for storage."""

    must_stop: bool


@dataclass
class _Progress:
    current: int | None = None
    cancelled: set[int] = field(default_factory=set)


_progress = _Progress()


def stop_if_cancelled() -> None:
    """Call it between samples. It does nothing outside a loader process."""
    if _progress.current in _progress.cancelled:
        raise CancelledError


def serve(subject: Any, connection: Connection) -> None:
    _detach()
    calls: SimpleQueue[tuple[Call, int]] = SimpleQueue()
    threading.Thread(target=_listen, args=(connection, calls), daemon=True).start()
    try:
        connection.send_bytes(b"started")
        while True:
            call, descriptor = calls.get()
            _progress.current, started = call.number, time.perf_counter()
            connection.send((_answer(subject, call, descriptor), time.perf_counter() - started))
            _progress.cancelled.discard(call.number)
    except ConnectionError:
        os._exit(0)


def _detach() -> None:
    # Amid a long call it would keep a dead worker's sockets open, and so delay the others.
    signal_when_orphaned(signal.SIGKILL)
    gc.freeze()  # The worker's garbage may hold CUDA's memory, which a fork cannot free.
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    # Neither OpenMP's threads nor a tokenizer's survive a fork.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    # A progress bar stands in for sys.stderr, and its thread may have held a lock.
    sys.stderr = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115


def _listen(connection: Connection, calls: SimpleQueue[tuple[Call, int]]) -> None:
    """The connection ends when the worker is gone, however it went."""
    try:
        while True:
            match connection.recv():
                case Call() as call:
                    calls.put((call, recv_handle(connection)))
                case Cancel(number):
                    _progress.cancelled.add(number)
                case Stopping(True):
                    lifecycle.ask(Request.STOP)
                case Stopping(False):
                    lifecycle.withdraw(Request.STOP, Request.LEAVE)
    finally:
        os._exit(0)


def _answer(subject: Any, call: Call, descriptor: int) -> Packed:
    """The result and the error, of which one is None."""
    writer = SegmentWriter(descriptor)
    with writer.in_use():
        outcome = result_or_error(call.function, (subject, *call.arguments))
        try:
            return writer.pack(outcome)
        except (MemoryError, OSError) as error:
            return SegmentWriter(descriptor).pack((None, error))
        except Exception as error:
            advice = "Collate it into tensors, lists and dicts, or pass --workers 0."
            refusal = UserError(f"a batch cannot be pickled: {error}. {advice}")
            return SegmentWriter(descriptor).pack((None, refusal))
