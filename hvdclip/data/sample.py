"""What every source yields, whatever its layout and modality."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Modality = Literal["image", "audio", "video", "text"]

# An encoded picture, sound or video; a video's encoded frames; or a text.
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
    """Indices into the source's `classes`."""
    score: float | None = None
    """The target of a pair loss."""
    question: str = ""
    question_id: int | str | None = None
    answers: tuple[str, ...] = ()
    """One for each person asked; empty in a test set whose answers are withheld."""


class BadSample(Exception):
    """One sample cannot be used, on any worker or attempt. The message is the cause and remedy."""


def undecodable(noun: str, content: bytes, cause: str) -> BadSample:
    if not content:
        return BadSample("the file is empty. Fetch it again, or remove the sample.")
    if content[:256].lstrip().startswith(b"<"):
        cause = "it is a web page or other markup"
    return BadSample(
        f"the {noun} cannot be decoded: {cause}. Fetch it again, or remove the sample."
    )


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
