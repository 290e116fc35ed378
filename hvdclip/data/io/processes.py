"""A fresh interpreter that runs one function for its parent, and never outlives it.

multiprocessing's spawn would import the parent's main module, and with it torch, in every child.
"""

from __future__ import annotations

import logging
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

# A scheduler signals every process of a job. The worker decides when to stop, and needs its
# loaders until then.
_PROGRAM = """
import signal, sys
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, signal.SIG_IGN)
sys.path[:] = sys.argv[2:]
from hvdclip.data.io.processes import serve
serve(int(sys.argv[1]))
"""


class Child:
    """Calls `function`, which is pickled once, in another process. For one thread at a time."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._unsent: Callable[..., Any] | None = function
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            )

    def __call__(self, *arguments: Any) -> Any:
        try:
            if self._unsent is not None:
                self._connection.send(self._unsent)
                self._unsent = None
            self._connection.send(arguments)
            result, error = self._connection.recv()
        except (EOFError, OSError):
            raise ended_early(self._process.wait()) from None
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        """Safe while another thread waits in a call, which then raises."""
        self._process.kill()
        self._process.wait()
        assert self._process.stdin is not None
        self._process.stdin.close()


def ended_early(code: int | None) -> ChildProcessError:
    return ChildProcessError(
        f"a data process ended with code {code}. If that is -9, the host may be out of memory: "
        "lower --workers."
    )


def serve(descriptor: int) -> None:
    logging.basicConfig(format="warning: %(message)s")
    threading.Thread(target=_die_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    try:
        function = connection.recv()
        while True:
            connection.send(result_or_error(function, connection.recv()))
    except (EOFError, ConnectionError):
        os._exit(0)


def result_or_error(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    try:
        return function(*arguments), None
    except Exception as error:
        # A traceback does not survive pickling; Python 3.11 and later print these notes.
        vars(error)["__notes__"] = [traceback.format_exc()]
        return None, error


def _die_with_parent() -> None:
    os.read(0, 1)  # The parent never writes, so this returns when it is gone, however it went.
    os._exit(0)
