"""Tells a loose file that is missing, which makes a bad sample, from one that is away.

Storage gives the same answer for both. So the files are listed when the data is opened, and one
that was there then is waited for.
"""

from __future__ import annotations

import bisect
import contextlib
import os
from array import array
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hvdclip.data.index.cache import digest_of, index_path, index_writer, load_index, lock
from hvdclip.data.io.retries import is_lasting, retry
from hvdclip.data.io.storage import Storage, is_url
from hvdclip.data.sample import BadSample
from hvdclip.errors import DataUnavailable
from hvdclip.outages import Result

_LOCK_SECONDS = 600


class Inventory:
    def __init__(
        self,
        key: object,
        paths: Callable[[], Iterable[str]] | None,
        witness: tuple[Storage, str] | None = None,
        *,
        all_listed: bool = False,
    ) -> None:
        """`key` names the list of local `paths`, which is read only if a folder has changed.

        Unless their server has `all_listed` the addresses, `witness` is one that shows it works.
        """
        self._cached = index_path("inventory", key)
        self._knows_paths, self._witness, self._all_listed = bool(paths), witness, all_listed
        summary = _load(self._cached) if paths else {"missing": []}
        if paths and summary is None:
            with lock(self._cached, _LOCK_SECONDS):
                summary = _load(self._cached) or _take(self._cached, paths())
        assert summary is not None
        self.missing = frozenset[str](summary["missing"])

    def read(self, path: str, attempt: Callable[[], Result]) -> Result:
        """`attempt` reads `path`. Raises `BadSample` only where the sample itself is at fault."""

        def read_or_judge() -> Result:
            try:
                return attempt()
            except OSError as error:
                if not is_lasting(error):
                    raise
                if self._is_defect(path, error, attempt):
                    raise unreadable_file(error.filename or path, error) from None
                raise

        try:
            return retry(path, read_or_judge, was_there=True)
        except DataUnavailable:
            # No folder shows that the target of a link has gone.
            with contextlib.suppress(OSError):
                self._cached.unlink()
            raise

    def _is_defect(self, path: str, error: OSError, attempt: Callable[[], object]) -> bool:
        if path in self.missing or error.filename in self.missing:
            return True
        if is_url(path):
            if self._all_listed or (self._witness and not self._witness[0].find(self._witness[1])):
                return False
        elif self._knows_paths and (
            isinstance(error, FileNotFoundError) or not os.path.exists(path)
        ):
            return False
        try:  # The storage may have come back between the two looks.
            attempt()
        except OSError as again:
            return type(again) is type(error)
        return False


def unreadable_file(path: str, error: OSError) -> BadSample:
    if isinstance(error, PermissionError):
        return BadSample(f"{path} may not be read. Change its permissions.")
    return BadSample(f"there is no file {path}. Correct the path or remove it.")


def _load(cached: Path) -> dict[str, Any] | None:
    if (index := load_index(cached, "")) is None:
        return None
    times = digest_of(list(map(_time_of, index.summary["folders"])))
    is_stale = times != index.summary["times"] or any(map(os.path.exists, index.summary["links"]))
    return None if is_stale else index.summary


def _take(cached: Path, paths: Iterable[str]) -> dict[str, Any]:
    """Each folder is listed once, which costs a file server far less than a look at each file."""
    listings: dict[str, array[int]] = {}
    times, absent = [], set()
    for path in (x for x in paths if not is_url(x)):
        folder, name = os.path.split(path)
        if (names := listings.get(folder)) is None:
            times.append(_time_of(folder))
            names = listings[folder] = _hashed_names(folder)
        place = bisect.bisect_left(names, hash(name))
        if place == len(names) or names[place] != hash(name):
            absent.add(path)
    # Not every file is listed: links, other spellings, and those in a folder that forbids it.
    missing = sorted(x for x in absent if not os.path.exists(x))
    summary = {"missing": missing, "folders": list(listings), "times": digest_of(times)}
    summary["links"] = list(filter(os.path.islink, missing))
    with index_writer(cached) as writer:
        writer.finish(stamp="", **summary)
    return summary


def _hashed_names(folder: str) -> array[int]:
    try:
        with os.scandir(folder) as entries:
            return array("q", sorted(hash(x.name) for x in entries if not x.is_symlink()))
    except (OSError, ValueError):
        return array("q")


def _time_of(folder: str) -> int | None:
    try:
        return os.stat(folder).st_mtime_ns
    except (OSError, ValueError):
        return None
