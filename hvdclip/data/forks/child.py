"""The life of a loader process."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import os
import signal
import socket
import stat
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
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
    """A segment's descriptor comes over a second socket. Each is answered, in their order."""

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


def serve(subject: Any, connection: Connection, segments: socket.socket) -> None:
    _detach()
    calls: SimpleQueue[tuple[Call, int]] = SimpleQueue()
    threading.Thread(target=_listen, args=(connection, segments, calls), daemon=True).start()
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
    _reopen_files()
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    # Neither OpenMP's threads nor a tokenizer's survive a fork.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    # A progress bar stands in for sys.stderr, and its thread may have held a lock.
    sys.stderr = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115


def _reopen_files() -> None:
    """Forks share a file's offset, so a dataset that seeks would read another loader's rows."""
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # Such as for the listing's own descriptor.
            is_read = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_read and stat.S_ISREG(os.fstat(number).st_mode):
                with open(f"/proc/self/fd/{number}", "rb", buffering=0) as own:
                    own.seek(os.lseek(number, 0, os.SEEK_CUR))
                    os.dup2(own.fileno(), number, os.get_inheritable(number))


def _listen(
    connection: Connection, segments: socket.socket, calls: SimpleQueue[tuple[Call, int]]
) -> None:
    """The connection ends when the worker is gone, however it went."""
    try:
        while True:
            match connection.recv():
                case Call() as call:
                    _, (descriptor,), _, _ = socket.recv_fds(segments, 1, 1)
                    calls.put((call, descriptor))
                case Cancel(number):
                    _progress.cancelled.add(number)
                case Stopping(True):
                    lifecycle.ask(Request.STOP)
                case Stopping(False):
                    lifecycle.withdraw(Request.STOP, Request.LEAVE)
    except (EOFError, ConnectionError):
        os._exit(0)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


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
