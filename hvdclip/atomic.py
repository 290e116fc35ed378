"""Writes a file or a folder so that a crash leaves either the old content or the new."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

TEMPORARY_SUFFIX = ".part"
_NAME_CHARACTERS = 48  # With the random part, this fits a name's 255 bytes in any script.


@contextlib.contextmanager
def atomic_path(
    path: Path, *, fsync: bool = True, before_rename: Callable[[], None] = lambda: None
) -> Iterator[Path]:
    """Yields an unused hidden path beside `path`, at which the caller creates a file or a folder.

    When the block ends, that is flushed to disk and renamed to `path`. If anything raises,
    `before_rename` included, it is removed and `path` stays as it was. Only a killed process
    leaves it behind, as `.NAME.RANDOM.part`.
    """
    name = f".{path.name[:_NAME_CHARACTERS]}.{uuid.uuid4().hex}{TEMPORARY_SUFFIX}"
    temporary = path.with_name(name)
    try:
        yield temporary
        if fsync:
            (_flush_folder if temporary.is_dir() else flush_to_disk)(temporary)
        before_rename()
        temporary.replace(path)
    except BaseException:
        shutil.rmtree(temporary, ignore_errors=True)
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def flush_to_disk(path: Path) -> None:
    """A file's content, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _flush_folder(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        flush_to_disk(path)
