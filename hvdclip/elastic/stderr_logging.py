"""Shows hvdclip's log on stderr, unless the program has set up logging itself."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator

from hvdclip.elastic import environment


@contextlib.contextmanager
def log_to_stderr() -> Iterator[None]:
    """Does nothing if the `hvdclip` logger or the root logger has a handler."""
    log = logging.getLogger("hvdclip")
    if log.handlers or logging.getLogger().handlers:
        yield
        return
    handler, level, propagate = _Handler(), log.level, log.propagate
    # What every worker would say alike is said by one.
    handler.addFilter(lambda x: x.levelno > logging.INFO or environment.speaks_for_the_job())
    log.addHandler(handler)
    log.setLevel(level or logging.INFO)
    log.propagate = False  # Or a library that gives the root a handler would double each line.
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # A progress bar replaces sys.stderr while it runs, to keep lines above itself.
        with contextlib.suppress(BrokenPipeError):  # A worker outlives its launcher to save.
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)
