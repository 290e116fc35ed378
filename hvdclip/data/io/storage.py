"""Files by path or by URL, behind the few operations that datasets need. All of them retry."""

from __future__ import annotations

import contextlib
import functools
import glob
import hashlib
import io
import json
import os
import posixpath
import resource
import stat
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from hvdclip.data.io.names import is_litter
from hvdclip.data.io.retries import Changed, is_lasting, retry
from hvdclip.data.sample import check_file_size

_MOST_DESCRIPTORS = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
# A worker reads at once from about as many shards as it has rows in a batch. It keeps as many
# indexes open, which leaves half of its descriptors for everything else.
OPEN_FILES = min(16_384, _MOST_DESCRIPTORS // 4)


class File(NamedTuple):
    path: str
    size: int
    stamp: str
    """Changes when the file is written."""
    is_folder: bool = False


class Storage(ABC):
    remote = False

    @abstractmethod
    def stat(self, path: str) -> File:
        """Raises `FileNotFoundError` or another lasting `OSError` where there is no such file."""

    @abstractmethod
    def read_range(self, file: File, offset: int, size: int) -> bytes:
        """Exactly `size` bytes, which must lie within the file."""

    @abstractmethod
    def read_file(self, path: str) -> bytes:
        """Raises `BadSample` for a file past the size limit."""

    @abstractmethod
    def list_folder(self, path: str) -> tuple[list[str], list[str]]:
        """The sorted names of the folders and of the files in it, without litter."""

    @abstractmethod
    def glob(self, pattern: str) -> list[str]: ...

    @abstractmethod
    def tree_stamp(self, path: str) -> str:
        """Changes when a file is added, removed or renamed anywhere below this folder."""

    def listed_files(self, folder: str) -> dict[str, File]:
        """By path. Empty unless one listing tells sizes and stamps, as an object store's does."""
        return {}

    def find(self, path: str) -> File | None:
        try:
            return self.stat(path)
        except OSError as error:
            if is_lasting(error):
                return None
            raise

    def folder(self, path: str) -> File:
        """A folder as one file, whose stamp covers all that is below it."""
        stamp = hashlib.sha256(json.dumps([self.tree_stamp(path)]).encode()).hexdigest()[:32]
        return File(path, 0, stamp, is_folder=True)

    def stat_again(self, file: File) -> File:
        return self.folder(file.path) if file.is_folder else self.stat(file.path)

    def walk(self, path: str, prefix: str = "") -> Iterator[tuple[str, list[str]]]:
        """Each folder's prefix (empty, or ending in a slash) and its files, in sorted order."""
        folders, files = self.list_folder(path)
        yield prefix, files
        for name in folders:
            yield from self.walk(f"{path}/{name}", f"{prefix}{name}/")

    def open(self, file: File) -> BinaryIO:
        """A seekable stream for reading most of a file in order."""
        return io.BufferedReader(_Stream(self, file), (8 if self.remote else 1) << 20)


class _Stream(io.RawIOBase):
    def __init__(self, storage: Storage, file: File) -> None:
        self._storage, self._file, self._position = storage, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._file.size - self._position)
        if size <= 0:
            return 0
        buffer[:size] = self._storage.read_range(self._file, self._position, size)
        self._position += size
        return size

    def readall(self) -> bytes:
        buffer = bytearray(max(0, self._file.size - self._position))
        self.readinto(buffer)
        return bytes(buffer)


def allow_more_descriptors(newest: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < hard and newest > soft // 2:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class Descriptor:
    """An open file that closes when its last reader lets go, so a cache may drop it at any time."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._number)
        allow_more_descriptors(self._number)
        status = os.fstat(self._number)
        self.size, self.stamp = status.st_size, str(status.st_mtime_ns)

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._number, size, offset)
        while len(data) < size:
            if not (more := os.pread(self._number, size - len(data), offset + len(data))):
                raise OSError("the file ends early")
            data += more
        return data


@functools.lru_cache(maxsize=OPEN_FILES)
def _descriptor(file: File) -> Descriptor:
    descriptor = Descriptor(file.path)
    if (descriptor.size, descriptor.stamp) != (file.size, file.stamp):
        raise Changed
    return descriptor


class LocalStorage(Storage):
    def stat(self, path: str) -> File:
        status = retry(path, lambda: os.stat(path))
        return File(path, status.st_size, str(status.st_mtime_ns), stat.S_ISDIR(status.st_mode))

    def read_range(self, file: File, offset: int, size: int) -> bytes:
        def attempt() -> bytes:
            try:
                return _descriptor(file).read(offset, size)
            except OSError:
                _descriptor.cache_clear()  # A stale NFS handle heals only by opening again.
                raise

        return retry(file.path, attempt)

    def read_file(self, path: str) -> bytes:
        def attempt() -> bytes:
            # Without O_NONBLOCK, opening a named pipe would wait for ever.
            with open(path, "rb", 0, opener=lambda p, f: os.open(p, f | os.O_NONBLOCK)) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode):
                    raise IsADirectoryError(path)
                if not status.st_size and 0 <= time.time() - status.st_mtime < 1:
                    raise OSError("it is being written")
                check_file_size(status.st_size)
                return file.readall()

        return retry(path, attempt)

    def list_folder(self, path: str) -> tuple[list[str], list[str]]:
        folders, files = [], []
        for entry in retry(path, lambda: list(os.scandir(path))):
            if is_litter(entry.name) or entry.name == "lost+found":
                continue
            if not entry.is_dir():
                files.append(entry.name)
            elif not (entry.is_symlink() and _leads_back(entry.path)):
                folders.append(entry.name)
        return sorted(folders), sorted(files)

    def glob(self, pattern: str) -> list[str]:
        return sorted(glob.glob(pattern, recursive=True))

    def tree_stamp(self, path: str) -> str:
        stamps = [self.stat(path).stamp]
        for name in self.list_folder(path)[0]:
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(f"{path}/{name}")
                # Two links mean that it has no subfolder, which saves listing its files.
                leaf = status.st_nlink == 2
                stamps.append(
                    str(status.st_mtime_ns) if leaf else self.tree_stamp(f"{path}/{name}")
                )
        return " ".join(stamps)


def _leads_back(link: str) -> bool:
    """Whether a walk that followed this link would come to it again."""
    target, folder = os.path.realpath(link), link
    while (parent := posixpath.dirname(folder)) != folder:
        folder = parent
        if f"{os.path.realpath(folder)}/".startswith(target.rstrip("/") + "/"):
            return True
    return False


def is_url(path: str) -> bool:
    scheme, separator, _ = path.partition("://")
    return bool(separator) and scheme.isalnum()
