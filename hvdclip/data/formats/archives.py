"""Compressed files: a `.gz` is unpacked as it is read, and a `.zip` once, into the cache."""

from __future__ import annotations

import contextlib
import gzip
import logging
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from hvdclip.atomic import TEMPORARY_SUFFIX, atomic_path
from hvdclip.cache import cache_folder
from hvdclip.data.index.cache import digest_of, lock
from hvdclip.data.io.names import is_litter
from hvdclip.data.io.storage import File, Storage
from hvdclip.errors import UserError

# Tables shrink up to some 30 times, media hardly at all, and a bomb 1,000 times.
MAX_RATIO = 200
ANY_RATIO_BYTES = 256 << 20
_GZIP = b"\x1f\x8b"
_LOCK_SECONDS = 60
_DAMAGE = (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError)

log = logging.getLogger(__name__)


def check_unpacked_size(size: int, file: File) -> None:
    if size > max(ANY_RATIO_BYTES, MAX_RATIO * file.size):
        raise UserError(
            f"{file.path} unpacks to over {MAX_RATIO} times its size and over "
            f"{ANY_RATIO_BYTES >> 20} MB, which is the limit. If it is sound, unpack it yourself."
        )


@contextlib.contextmanager
def undamaged(path: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise UserError(f"{path} is cut short or damaged ({error}). Copy it again.") from None


@contextlib.contextmanager
def open_unpacked(storage: Storage, file: File) -> Iterator[BinaryIO]:
    """A seekable stream of the file's content, whether or not gzip has compressed it."""
    with storage.open(file) as stream:
        is_packed = stream.read(len(_GZIP)) == _GZIP
        stream.seek(0)
        if not is_packed:
            yield stream
            return
        with undamaged(file.path), gzip.open(stream) as unpacked:
            while unpacked.read(1 << 20):
                check_unpacked_size(unpacked.tell(), file)
            unpacked.seek(0)
            yield cast(BinaryIO, unpacked)


def read_start(storage: Storage, file: File, size: int) -> bytes:
    """Up to `size` bytes of the unpacked content, to tell its format by."""
    start = storage.read_range(file, 0, min(size, file.size))
    with contextlib.suppress(zlib.error):
        if start.startswith(_GZIP):
            return zlib.decompressobj(wbits=31).decompress(start, size)
    return start


def is_zip(path: str) -> bool:
    return path.lower().endswith(".zip")


def unpack_zip(storage: Storage, file: File) -> str:
    """The folder of its content."""
    target = cache_folder("unpacked") / digest_of(file) / Path(file.path).stem
    if not target.is_dir():
        target.parent.mkdir(exist_ok=True)
        with lock(target.parent, _LOCK_SECONDS + file.size / 5e6) as held:
            for unfinished in target.parent.glob(f".*{TEMPORARY_SUFFIX}") if held else ():
                shutil.rmtree(unfinished, ignore_errors=True)
            if not target.is_dir():
                _extract(storage, file, target)
    return str(target)


def _extract(storage: Storage, file: File, target: Path) -> None:
    with undamaged(file.path), storage.open(file) as stream, zipfile.ZipFile(stream) as archive:
        members = [x for x in archive.infolist() if not is_litter(x.filename)]
        # zipfile reads no more of a member than its header declares.
        check_unpacked_size(size := sum(x.file_size for x in members), file)
        if size > shutil.disk_usage(target.parent).free:
            raise UserError(
                f"{file.path} unpacks to {size / 1e9:.1f} GB, and {target.parent} has less room. "
                "Set HVDCLIP_CACHE to a larger disk, or unpack it yourself."
            )
        log.info("unpacking %s into %s; this is done once", file.path, target)
        try:
            with atomic_path(target, fsync=False) as temporary:
                temporary.mkdir()
                archive.extractall(temporary, members)  # It keeps every path inside the folder.
        except (RuntimeError, NotImplementedError, OSError) as error:
            if not target.is_dir():  # Otherwise a process that was thought frozen has done it.
                raise UserError(
                    f"cannot unpack {file.path} into {target}: {error}. Unpack it yourself."
                ) from None
