"""Reads text as an editor or a spreadsheet saved it: in Unicode, or in Windows-1252."""

from __future__ import annotations

import contextlib
import io
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from hvdclip.errors import UserError

MAX_LINE_LENGTH = 100_000
_BLOCK = 1 << 20
# A guess among all legacy encodings is wrong for one small table in five, so the rest are named.
_NARROW = ["utf_8", "utf_16", "utf_32", "cp1252"]
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_REMEDY = "Save it as UTF-8, or name its encoding, as in --encoding gbk, shift_jis or cp1251."

log = logging.getLogger(__name__)


class NotText(UserError):
    """The bytes are no text in the encoding that was named or detected."""


def detect_encoding(raw: bytes, name: str) -> str:
    is_wide = 3 * raw[:256].count(0) > len(raw[:256]) > 1
    # The library takes some valid UTF-8 for Windows-1252, such as the caption "the → ".
    with contextlib.suppress(UnicodeDecodeError):
        if not is_wide and (raw.isascii() or raw.decode()):
            return "utf_8"
    from charset_normalizer import from_bytes

    candidates = _WIDE if is_wide else _NARROW
    # At the default threshold, it refuses Western captions such as "¿Qué año?".
    match = from_bytes(raw, cp_isolation=candidates, threshold=1).best()
    if match is None:
        raise NotText(f"{name} is not text in Unicode or Windows-1252. {_REMEDY}")
    return match.encoding


def encoding_warning(raw: bytes, name: str) -> str | None:
    """What the user must check, if the encoding that is detected in these bytes is a guess."""
    if (encoding := detect_encoding(raw, name)).startswith("utf"):
        return None
    line = next(x for x in raw.splitlines() if not x.isascii()).decode(encoding)
    start = max(0, next(at for at, x in enumerate(line) if not x.isascii()) - 40)
    return (
        f"{name} is not Unicode, and is read as Windows-1252: {line[start : start + 120]!r}. "
        "If that is garbled, name its encoding, as in --encoding gbk, shift_jis or cp1251."
    )


def decode_text(raw: bytes, encoding: str | None = None, name: str = "the file") -> str:
    """With `\\n` line ends. Raises `NotText`."""
    with open_text(io.BytesIO(raw), name, encoding or detect_encoding(raw, name)) as text:
        return text.read().removeprefix("\ufeff")


def telling_block(stream: BinaryIO) -> bytes:
    """The first lines that are not plain ASCII, since no others show the encoding."""
    while block := stream.read(_BLOCK) + stream.readline(_BLOCK):
        if b"\0" in block:
            block += stream.read(-len(block) % 4)  # The rest of a wide line end.
        if b"\0" in block or not block.isascii():
            break
    stream.seek(0)
    # A line of over a block was cut, perhaps within a character.
    return block if len(block) < 2 * _BLOCK else block.rstrip(bytes(range(128, 256)))


@contextlib.contextmanager
def open_text(stream: BinaryIO, path: str, encoding: str | None = None) -> Iterator[TextIO]:
    """`decode_text` for a seekable file of any size, which stays open."""
    text = io.TextIOWrapper(stream, encoding or detect_encoding(telling_block(stream), path))
    try:
        yield text
    except UnicodeError as error:
        at = getattr(error, "start", 0)
        near = bytes(getattr(error, "object", b"")[max(0, at - 40) : at + 20])
        raise NotText(f"{path} is not all in {text.encoding}: see {near!r}. {_REMEDY}") from None
    finally:
        if not stream.closed:
            text.detach()


def read_text(path: str | Path, what: str, max_mb: int = 64, encoding: str | None = None) -> str:
    """The file's text with `\\n` line ends. `what` names its role in a message."""
    try:
        with open(path, "rb") as file:
            raw = file.read((max_mb << 20) + 1)
    except OSError as error:
        raise UserError(f"cannot read {what} {path}: {error.strerror}. Check the path.") from None
    if len(raw) > max_mb << 20:
        raise UserError(f"{what} {path} is over {max_mb} MB. Is it the right file?")
    with contextlib.suppress(NotText):
        text = decode_text(raw, encoding)
        if "\0" not in text and "\ufffd" not in text:
            if not encoding and (warning := encoding_warning(raw, f"{what} {path}")):
                log.warning("%s", warning)
            return text
    raise UserError(f"{what} {path} is not text in a known encoding. Save it as UTF-8.")


def split_lines(text: str) -> list[str]:
    """The entries of a list with one a line, without blank lines, padding or a sheet's quotes."""
    text = text.replace("\xa0", " ")
    lines = (line.strip().strip("\ufeff\u200b\x1a").strip() for line in text.split("\n"))
    return [entry for line in lines if (entry := _unquoted(line))]


def _unquoted(line: str) -> str:
    inner = line[1:-1]
    if len(line) > 1 and line[0] == line[-1] == '"' and '"' not in inner.replace('""', ""):
        return inner.replace('""', '"').strip()
    return line


def read_lines(path: str | Path, what: str, encoding: str | None = None) -> list[str]:
    """The entries of a file of class names, templates or hosts. An empty file is refused."""
    text = read_text(path, what, encoding=encoding)
    for number, line in enumerate(text.split("\n"), start=1):
        if len(line) > MAX_LINE_LENGTH:
            raise UserError(
                f"{what} {path}, line {number}: it has {len(line):,} characters, and the limit "
                f"is {MAX_LINE_LENGTH:,}. Write one entry a line."
            )
    lines = split_lines(text)
    if not lines:
        raise UserError(f"{what} {path} is empty. Write one entry a line.")
    return lines
