"""The ways in which a job ends early on purpose. Each is one message and an exit code."""

from __future__ import annotations

import difflib
import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

_PACKAGE = f"{Path(__file__).parent}/"


class JobStop(Exception):
    """Ends the whole job with a message and no traceback. Replacing a worker would not help."""

    exit_code = 3


class UserError(JobStop, ValueError):
    """A mistake in a flag, a file or a call. The message names the cause and the remedy."""

    exit_code = 2


class Interrupted(JobStop):
    """A signal asked this worker to leave, and it has done so between two steps."""

    exit_code = 143


class DataUnavailable(JobStop):
    """Storage failed for longer than a worker waits. It says nothing about a sample."""

    def __init__(self, message: str, path: str | None = None) -> None:
        """Another host may still be able to read `path`."""
        super().__init__(message)
        self.path = path


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`: it lists them, or the nearest of many."""
    names = sorted(known)
    if len(names) <= 20:
        return UserError(f"unknown {kind} {name!r}. Use one of: {', '.join(names)}.")
    nearest = difflib.get_close_matches(name, names, n=5, cutoff=0.3)
    return UserError(
        f"unknown {kind} {name!r}. The nearest are: {', '.join(nearest or names[:5])}."
    )


def describe_error(error: BaseException) -> str:
    """One line about an error in a user's code, with the last place in that code."""
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), _PACKAGE)
    frames = traceback.extract_tb(error.__traceback__)
    own = [x for x in frames if not x.filename.startswith(libraries)]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    # Without objects' addresses, every worker says the same.
    text = re.sub(r" at 0x[0-9a-f]+", "", " ".join(str(error).split()))[:500].rstrip(".")
    return f"{type(error).__name__}: {text}{place}" if text else f"{type(error).__name__}{place}"
