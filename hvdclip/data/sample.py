"""What every source yields, whatever its layout and modality."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Modality = Literal["image", "audio", "video", "text"]

# An encoded picture, sound or video; a video's encoded frames; or a text.
Content = bytes | tuple[bytes, ...] | str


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


class BadSample(Exception):
    """One sample cannot be used, on any worker or attempt. The message is the cause and remedy."""


@dataclass(frozen=True)
class BadRecord:
    """A bad sample, as `events.jsonl` and `hvdclip check` name it."""

    id: int
    file: str
    row: str
    reason: str
