"""Tells an I/O error that may pass from one that will not, and waits for the first kind."""

from __future__ import annotations

import contextlib
import errno
import logging
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from hvdclip.errors import JobStop, UserError

Result = TypeVar("Result")

# Seconds before each further attempt: about two minutes in all.
PAUSES = (0.0, 0.05, 0.2, 0.5, 1, 2, 4, 8, 15, 30, 60)
_LASTING = (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError)
_jitter = random.Random()

log = logging.getLogger(__name__)


class DataUnavailable(OSError):
    """Storage failed for longer than the retries last. It says nothing about a sample."""


def is_lasting(error: BaseException) -> bool:
    """Whether storage gave a definite answer about the path."""
    odd_name = getattr(error, "errno", None) in (errno.ENAMETOOLONG, errno.ELOOP)
    return isinstance(error, _LASTING) or odd_name


@contextlib.contextmanager
def readable(path: str) -> Iterator[None]:
    """While data is being opened, a file that is missing or forbidden is the user's to mend."""
    try:
        yield
    except OSError as error:
        if not is_lasting(error):
            raise
        raise UserError(
            f"cannot read {error.filename or path}: {error.strerror or error}. "
            "Check the path and its permissions."
        ) from None


def retry(path: str, attempt: Callable[[], Result]) -> Result:
    """Raises a lasting `OSError` at once, and `DataUnavailable` when the attempts run out."""
    pauses = iter(PAUSES)
    while True:
        try:
            return attempt()
        except (JobStop, DataUnavailable):
            raise
        except OSError as error:
            if is_lasting(error):
                raise
            if (pause := next(pauses, None)) is None:
                raise DataUnavailable(
                    f"cannot read {path} after {len(PAUSES) + 1} attempts: {error}. "
                    "Check the storage, then run the same command again."
                ) from error
            if pause >= 4:
                log.warning("cannot read %s (%s); trying again in %d s", path, error, pause)
            time.sleep(pause * _jitter.uniform(0.75, 1.25))
