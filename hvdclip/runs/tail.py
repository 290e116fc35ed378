"""Follows a file of records as it grows."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from hvdclip.runs.layout import Record, parse_record


class _Summary(Protocol):
    def add(self, record: Record) -> None: ...


Summary = TypeVar("Summary", bound=_Summary)


class Tail(Generic[Summary]):
    """Reads each line once, and starts again only if a resumed job has cut the file back."""

    def __init__(self, path: Path, new_summary: Callable[[], Summary]) -> None:
        self._path, self._new_summary = path, new_summary
        self._summary, self._offset, self._last_line = new_summary(), 0, b""

    def read(self) -> Summary:
        """The summary of all whole lines so far."""
        if not self._path.exists():
            self._start_again()
            return self._summary
        with self._path.open("rb") as file:
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:
                self._start_again()
                file.seek(0)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                if record := parse_record(line):
                    self._summary.add(record)
                self._offset, self._last_line = self._offset + len(line), line
        return self._summary

    def _start_again(self) -> None:
        self._summary, self._offset, self._last_line = self._new_summary(), 0, b""
