"""Ends the program quickly, and only for a good reason."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from typing import Any, NoReturn, TextIO, cast


class QuickExit:
    """Skips the interpreter's teardown, which takes seconds with torch and stops the heartbeat.

    Import this module before any library, so that their exit handlers still run, before ours.
    """

    def __init__(self) -> None:
        self._code: int | None = None
        atexit.register(self._skip_teardown)

    def __call__(self, code: int) -> NoReturn:
        self._code = code
        sys.exit(code)

    def _skip_teardown(self) -> None:
        if self._code is None or "mpi4py.MPI" in sys.modules:  # It finalises MPI in the teardown.
            gc.unfreeze()  # Or extension modules report their frozen objects as leaks.
            return
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(self._code)


exit_with = QuickExit()


@contextlib.contextmanager
def ignoring_a_closed_stdout() -> Iterator[None]:
    """When a reader such as `head` has had enough, the command still finishes its work."""
    if sys.stdout is None:  # It was closed from the start, and `print` then does nothing.
        yield
        return
    stdout = _Stdout(sys.stdout)
    with contextlib.redirect_stdout(cast(TextIO, stdout)):
        try:
            yield
        finally:
            stdout.flush()


class _Stdout:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discarding_once_closed():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discarding_once_closed():
            self._stream.flush()

    @contextlib.contextmanager
    def _discarding_once_closed(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
