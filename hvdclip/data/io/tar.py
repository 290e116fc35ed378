"""Walks a tar's headers.

tarfile takes a shard that is cut within a header for a complete one, and would lose the rest
unnoticed. It also took 90 to 170 µs a member to these 16 to 22, which doubled the time to index a
shard of 20 kB images; `TarInfo.frombuf` alone took 60.
"""

from __future__ import annotations

import re
import shlex
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from hvdclip.data.io.storage import File
from hvdclip.errors import UserError

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_MAX_EXTENSION_BYTES = 1 << 20
_COMPRESSORS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
}
_PAX_FIELD = re.compile(rb"(?:^|\n)\d+ (path|linkpath|size)=([^\n]*)")


class TarCut(Exception):
    """The archive is cut short or damaged from here on, in the member `name` if in any."""

    def __init__(self, position: int, name: str = "") -> None:
        self.position, self.name = position, name


def refuse_compressed(head: bytes, path: str) -> None:
    for magic, program in _COMPRESSORS.items():
        if head.startswith(magic):
            stem = re.sub(r"\.(gz|bz2|xz|zst)$", "", re.sub(r"\.tgz$", ".tar", path))
            target = re.sub(r"(\.\w+)?$", r".plain\1", path, count=1) if stem == path else stem
            raise UserError(
                f"{path} is compressed, so it cannot be read in place. "
                f"Run: {program} -dc < {shlex.quote(path)} > {shlex.quote(target)}"
            )


def members(stream: BinaryIO, file: File) -> Iterator[tuple[str, int, int]]:
    """The name, offset and size of each regular file. The caller may move the stream meanwhile."""
    position, ended = 0, False
    overrides: dict[bytes, bytes] = {}
    seen: dict[str, tuple[int, int]] = {}
    while position < file.size:
        stream.seek(position)
        header = stream.read(_BLOCK)
        if header == _ZEROS:  # Reading on finds archives that were joined with cat.
            position, ended = position + _BLOCK, True
            continue
        size = _size(header, overrides)
        if size is None:
            if position == 0:
                _refuse_other_format(header, file.path)
            raise TarCut(position)
        ended, kind, start = False, header[156:157], position + _BLOCK
        position = start + -(-size // _BLOCK) * _BLOCK
        if kind in b"xLK" and size <= _MAX_EXTENSION_BYTES:
            overrides |= _extension(kind, stream.read(size))
            continue
        name = _text(overrides.get(b"path") or _name(header))
        if start + size > file.size:
            raise TarCut(start, name)
        if kind in b"07\0" and not name.endswith("/"):
            seen[name] = start, size
            yield name, start, size
        elif kind == b"1":  # tar stores a second name of the same file as a link to the first.
            target = _text(overrides.get(b"linkpath") or header[157:257].partition(b"\0")[0])
            if target in seen:
                yield name, *seen[target]
        overrides = {}
    if not ended:
        raise TarCut(file.size)


def _size(header: bytes, overrides: dict[bytes, bytes]) -> int | None:
    """None unless this is a complete header with the right checksum."""
    if len(header) < _BLOCK:
        return None
    # Adler-32's low half is one more than the sum of the bytes, for as few bytes as these.
    halves = zlib.adler32(header[:256]) & 0xFFFF, zlib.adler32(header[256:]) & 0xFFFF
    try:
        if _octal(header[148:156]) != sum(halves) - 2 - sum(header[148:156]) + 8 * ord(" "):
            return None
        if b"size" in overrides and header[156:157] not in b"xLK":
            return abs(int(overrides[b"size"]))
        if header[124] == 0x80:
            return int.from_bytes(header[125:136], "big")
        return abs(_octal(header[124:136]))
    except ValueError:
        return None


def _octal(field: bytes) -> int:
    return int(field.strip(b"\0 ") or b"0", 8)


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _text(name: bytes) -> str:
    return name.decode("utf-8", "backslashreplace").removeprefix("./")


def _extension(kind: bytes, body: bytes) -> dict[bytes, bytes]:
    if kind == b"x":
        return dict(_PAX_FIELD.findall(body))
    return {b"path" if kind == b"L" else b"linkpath": body.partition(b"\0")[0]}


def _refuse_other_format(head: bytes, path: str) -> None:
    refuse_compressed(head, path)
    if len(head) == _BLOCK or b"\0" not in head:
        raise UserError(
            f"{path} is not a tar archive: it starts with {head[:24]!r}. "
            "If it is a failed download, fetch it again or leave it out."
        )
