"""The index of one shard, table or folder: a record for each sample, read from disk on demand.

The file holds a header (magic, version), the records end to end, their offsets as count + 1
little-endian 64-bit numbers, a JSON summary, and the summary's offset.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import logging
import struct
import sys
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from hvdclip.atomic import TEMPORARY_SUFFIX, atomic_path
from hvdclip.cache import cache_folder
from hvdclip.data.io.retries import retry
from hvdclip.data.io.storage import Descriptor
from hvdclip.errors import UserError

VERSION = 1
_MAGIC = b"hvdclip index\n"
_HEADER = struct.Struct(f"<{len(_MAGIC)}sH")
_OFFSET = struct.Struct("<Q")
_SPAN = struct.Struct("<QQ")

_encode = json.JSONEncoder(separators=(",", ":")).encode

log = logging.getLogger(__name__)


def digest_of(*things: Any) -> str:
    return hashlib.sha256(_encode(things).encode()).hexdigest()[:32]


class IndexWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets = array("Q", [file.write(_HEADER.pack(_MAGIC, VERSION))])
        self._digest = hashlib.sha256()

    def add(self, record: Any, attachment: bytes = b"", key: str = "") -> None:
        """One sample: anything that JSON can hold, and bytes that have no other address.

        A `key` joins a record that is a dict. It only names the sample, so it is not digested.
        """
        data = _encode(record).encode() + b"\0" + attachment
        self._digest.update(data)
        if key:
            data = _encode(record | {"key": key}).encode() + b"\0" + attachment
        self._offsets.append(self._offsets[-1] + self._file.write(data))

    def witness(self, content: bytes) -> None:
        """Lets content that stays in the data's own file count towards the digest."""
        self._digest.update(content)

    def finish(self, **summary: Any) -> None:
        summary |= {"count": len(self._offsets) - 1, "digest": self._digest.hexdigest()[:32]}
        if sys.byteorder == "big":
            self._offsets.byteswap()
        self._file.write(self._offsets)
        position = self._file.tell()
        self._file.write(_encode(summary).encode() + _OFFSET.pack(position))


def index_path(*identity: Any) -> Path:
    name = digest_of(*identity)
    return _folder() / name[:2] / f"{name[2:]}.index"


def _folder() -> Path:
    return cache_folder("indexes") / f"v{VERSION}"


@contextlib.contextmanager
def index_writer(path: Path) -> Iterator[IndexWriter]:
    """The file appears complete or not at all, however many jobs write it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The file stays open, and so locked, until it has its name.
        with contextlib.ExitStack() as opened, atomic_path(path) as temporary:
            file = opened.enter_context(temporary.open("wb"))
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            writer = IndexWriter(file)
            file.flush()
            yield writer
            file.flush()
    except OSError as error:
        raise UserError(
            f"cannot write the index {path}: {error.strerror}. "
            "Set HVDCLIP_CACHE to a folder that you can write and that has room."
        ) from None


def clear_unfinished_indexes() -> None:
    """Those of killed processes. A living writer locks its file before it writes the first byte."""
    for path in _folder().glob(f"*/*{TEMPORARY_SUFFIX}"):
        with contextlib.suppress(OSError), path.open("r+b") as file:
            if path.stat().st_size:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


@contextlib.contextmanager
def lock(path: Path, seconds: float) -> Iterator[bool]:
    import filelock

    with contextlib.ExitStack() as stack:
        held = True
        try:
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock"), timeout=seconds))
        except filelock.Timeout:
            held = False
        except (OSError, NotImplementedError):
            log.debug("cannot lock %s; building it regardless", path)
        yield held


class Index:
    def __init__(self, path: Path) -> None:
        """Raises ValueError for a damaged file."""
        self._file = file = Descriptor(path)
        end = file.size - _OFFSET.size
        if end < _HEADER.size:
            raise ValueError("too short for an index")
        magic, version = _HEADER.unpack(file.read(0, _HEADER.size))
        if magic == _MAGIC and version > VERSION:
            raise UserError(
                f"the index {path} has version {version}, and this hvdclip reads {VERSION}. "
                "Upgrade hvdclip, or delete the file."
            )
        (position,) = _OFFSET.unpack(file.read(end, _OFFSET.size))
        if (magic, version) != (_MAGIC, VERSION) or position >= end:
            raise ValueError("not an index of this version")
        self.summary: dict[str, Any] = json.loads(file.read(position, end - position))
        self._offsets_at = position - _OFFSET.size * (self.summary["count"] + 1)

    def read(self, row: int) -> tuple[Any, bytes]:
        """The record and its attachment."""
        start, end = _SPAN.unpack(
            self._file.read(self._offsets_at + _OFFSET.size * row, _SPAN.size)
        )
        record, _, attachment = self._file.read(start, end - start).partition(b"\0")
        return json.loads(record.decode()), attachment


def load_index(path: Path, stamp: str) -> Index | None:
    """None where it is missing, damaged, or made from data with another stamp."""
    try:
        index = retry(str(path), lambda: Index(path))
    except UserError:
        raise
    except (FileNotFoundError, ValueError):
        return None
    return index if index.summary["stamp"] == stamp else None
