"""What every dataset yields, whatever its layout and modality."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

from hvdclip.errors import UserError

# A file's bytes, such as an encoded image; a video's encoded frames; or a text.
Content = bytes | tuple[bytes, ...] | str

# Past these, a sample is bad.
MAX_FILE_BYTES = 1 << 30
MAX_TEXT_LENGTH = 100_000


@dataclass(frozen=True)
class Sample:
    key: str
    """The id that users know it by: a path, a member name or a row."""
    content: Content
    """What the first tower reads."""
    texts: tuple[str, ...] = ()
    """Its captions, or an anchor's positive."""
    negatives: tuple[str, ...] = ()
    labels: tuple[int, ...] = ()
    """Indices into the dataset's `classes`."""
    score: float | None = None
    """The target of a pair loss."""
    image_id: int | str | None = None
    """What COCO's result files call the image."""
    question: str = ""
    question_id: int | str | None = None
    answers: tuple[str, ...] = ()
    """One for each person asked; empty in a test set whose answers are withheld."""


class BadSample(Exception):
    """One sample cannot be used, on any worker or attempt. The message is the cause and remedy."""


class OtherModality(UserError):
    """The data may be valid, but it is not of the modality asked for."""


@contextlib.contextmanager
def decoding(noun: str, content: bytes, *, may_be_markup: bool = False) -> Iterator[None]:
    """Blames the sample for what a decoder raises, which on damaged input is nearly anything."""
    if not content:
        raise BadSample("the file is empty. Fetch it again, or remove the sample.")
    try:
        yield
    except (BadSample, MemoryError, ImportError):
        raise
    except Exception as error:
        # Without the buffer's address, every worker gives the same reason.
        cause = re.sub(r" ?<_io\.BytesIO[^>]*>|: '<none>'", "", str(error)).rstrip(".")
        if content[:256].lstrip().startswith(b"<") and not may_be_markup:
            cause = "it is a web page or other markup"
        raise BadSample(
            f"the {noun} cannot be decoded: {cause}. Fetch it again, or remove the sample."
        ) from None


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise BadSample(
            f"the file has {size >> 20:,} MB, and the limit is {MAX_FILE_BYTES >> 20:,}. "
            "Shrink it or split it."
        )


@dataclass(frozen=True)
class BadRecord:
    """A bad sample, as `events.jsonl` and `hvdclip check` name it."""

    id: int
    file: str
    row: str
    reason: str
