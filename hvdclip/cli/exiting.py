"""Ends the program without the interpreter's teardown.

With torch loaded that takes seconds, and it stops the heartbeat, so the launcher would take a
worker that has finished for a frozen one.
"""

from __future__ import annotations

import atexit
import gc
import os
import sys
from typing import NoReturn


class QuickExit:
    """Create it before importing libraries, so that their exit handlers still run, before ours."""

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
