"""Reads text in whatever encoding an editor or a spreadsheet saved it."""

from __future__ import annotations

import codecs
import io
from pathlib import Path
from typing import BinaryIO, TextIO

from hvdclip.errors import UserError

MAX_LINE_LENGTH = 100_000
_MARKS = [
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_FALLBACK = "hvdclip-windows-1252"


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """Only the bytes that are not UTF-8 fall back, so that one stray byte spoils nothing else."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_FALLBACK, _as_windows_1252)


def _encoding(head: bytes) -> str:
    if head.startswith((b"\xef", b"\xff", b"\xfe", b"\0")):
        for mark, encoding in _MARKS:
            if head.startswith(mark):
                return encoding
    if len(head) > 1 and head.count(0) > len(head) // 3:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return "utf-8"


def decode_text(raw: bytes) -> str:
    """UTF-8, UTF-16 or Windows-1252 as text with `\\n` line ends."""
    return raw.decode(_encoding(raw[:256]), _FALLBACK).replace("\r\n", "\n").replace("\r", "\n")


def stream_text(stream: BinaryIO) -> TextIO:
    """`decode_text` for a seekable file of any size."""
    encoding = _encoding(stream.read(256))
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding, _FALLBACK)


def read_text(path: str | Path, what: str, max_mb: int = 64) -> str:
    """The file's text with `\\n` line ends. `what` names its role in a message."""
    try:
        with open(path, "rb") as file:
            raw = file.read((max_mb << 20) + 1)
    except OSError as error:
        raise UserError(f"cannot read {what} {path}: {error.strerror}. Check the path.") from None
    if len(raw) > max_mb << 20:
        raise UserError(f"{what} {path} is over {max_mb} MB. Is it the right file?")
    text = decode_text(raw)
    if "\0" in text or "\ufffd" in text:
        raise UserError(f"{what} {path} is not text in a known encoding. Save it as UTF-8.")
    return text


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


def read_lines(path: str | Path, what: str) -> list[str]:
    """The entries of a file of class names, templates or hosts. An empty file is refused."""
    text = read_text(path, what)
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
