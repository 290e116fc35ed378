"""Tells an I/O error that may pass from one that will not, and waits for the first kind."""

from __future__ import annotations

import contextlib
import errno
import time
from collections.abc import Callable, Iterator

from hvdclip.elastic.lifecycle import lifecycle
from hvdclip.errors import DataUnavailable, UserError
from hvdclip.outages import TIMEOUT_VARIABLE, Result, wait_out

_LASTING = (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError)
# A job that has been told to stop must save before it is killed.
SECONDS_WHILE_STOPPING = 2


class NoSuchData(UserError):
    """A file or folder of the data is missing or forbidden."""


class Changed(OSError):
    """A file is not as it was when it was indexed."""

    def __init__(self, message: str = "it changed while it was in use") -> None:
        super().__init__(message)


def is_lasting(error: BaseException) -> bool:
    """Whether storage gave a definite answer about the path."""
    odd_name = getattr(error, "errno", None) in (errno.ENAMETOOLONG, errno.ELOOP)
    return isinstance(error, _LASTING) or odd_name


@contextlib.contextmanager
def readable(path: str) -> Iterator[None]:
    """While data is being opened, a file that is missing or forbidden is the user's to fix."""
    try:
        yield
    except Changed:
        raise NoSuchData(f"{path} is being written. Wait until it is complete.") from None
    except OSError as error:
        if not is_lasting(error):
            raise
        raise NoSuchData(
            f"cannot read {error.filename or path}: {error.strerror or error}. "
            "Check the path and its permissions."
        ) from None


def retry(path: str, attempt: Callable[[], Result], *, was_there: bool = False) -> Result:
    """Raises `DataUnavailable` when the time runs out.

    Unless the file is known to have been there, a definite answer is raised at once.
    """
    start = time.monotonic()

    def is_outage(error: Exception) -> bool:
        is_definite = is_lasting(error) or isinstance(error, Changed)
        return isinstance(error, OSError) and (was_there or not is_definite)

    def is_worth_waiting(error: Exception) -> bool:
        is_late = lifecycle.must_stop and time.monotonic() - start > SECONDS_WHILE_STOPPING
        return is_outage(error) and not is_late

    try:
        return wait_out(attempt, is_worth_waiting)
    except OSError as error:
        if not is_outage(error):
            raise
        raise DataUnavailable(
            f"could not read {error.filename or path} for {time.monotonic() - start:.0f} s: "
            f"{error.strerror or error}. Bring it back as it was, or raise {TIMEOUT_VARIABLE}. "
            "The same command then goes on.",
            None if isinstance(error, Changed) else path,
        ) from error
