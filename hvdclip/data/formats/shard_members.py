"""Which members of a tar make up a sample, and which are extras that nothing reads."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hvdclip.data.index.stats import DatasetStats
from hvdclip.data.modalities.registry import media_suffixes

Span = Sequence[int]  # A member's offset and size.

# video2dataset stores a video's audio track beside it in these.
AUDIO_TRACKS = ("m4a", "aac")
_MAIN_PARTS = ("image", "img", "rgb", "color", "photo", "input", "audio", "video")
_PASSED_OVER = "passed over "
_KINDS_NAMED = 5


class Member(NamedTuple):
    key: str
    suffix: str
    span: Span
    content: bytes | None
    """A sidecar's, unless it is too large."""


@dataclass
class Group:
    """The members that share a key."""

    key: str
    spans: dict[str, Span] = field(default_factory=dict)
    sidecars: dict[str, bytes] = field(default_factory=dict)

    @property
    def roles(self) -> set[str]:
        return {media_suffixes().get(suffix, suffix) for suffix in self.spans}

    @property
    def has_media(self) -> bool:
        return any(suffix in media_suffixes() for suffix in self.spans)

    @property
    def stem(self) -> str:
        """The key up to the first dot of its file name, which is webdataset's key."""
        folder, slash, name = self.key.rpartition("/")
        return folder + slash + name.partition(".")[0]

    @property
    def is_main(self) -> bool:
        """Whether its name says that it is the sample itself, as `7.jpg` or `7.rgb.jpg` does."""
        return self.key[len(self.stem) + 1 :].lower() in ("", *_MAIN_PARTS)


class Extras:
    """Counts one shard's unread members by their endings."""

    def __init__(self) -> None:
        self._kinds, self._first = Counter[str](), ""

    def add(self, key: str, ending: str) -> None:
        self._kinds[re.sub(r"\.\d+\b", ".N", ending[:40]) or "without a suffix"] += 1
        self._first = self._first or key + ending

    def record(self, stats: DatasetStats, path: str) -> None:
        for place, (kind, count) in enumerate(self._kinds.most_common()):
            stats.counts[_PASSED_OVER + (kind if place < _KINDS_NAMED else "others")] += count
        if self._first:
            stats.details["first_extra"] = f"{self._first} in {path}"


def warn_of_extras(stats: DatasetStats) -> list[str]:
    """One warning for all the shards."""
    counts = {k: x for k, x in stats.counts.items() if k.startswith(_PASSED_OVER)}
    if not counts:
        return []
    kinds = [f"{x:,} {k.removeprefix(_PASSED_OVER)}" for k, x in Counter(counts).most_common()]
    named = ", ".join(kinds[:_KINDS_NAMED]) + ", and more" * (len(kinds) > _KINDS_NAMED)
    return [
        f"{sum(counts.values()):,} member(s) of the shards are passed over, since a sample is one "
        f"file with its caption or label: {named}. The first is {stats.details['first_extra']}."
    ]


def without_audio_tracks(members: list[Member], extras: Extras) -> list[Member]:
    """In a shard of videos, or beside the same clip in another format, they are no samples."""
    others = [
        (x.key, media_suffixes().get(x.suffix)) for x in members if x.suffix not in AUDIO_TRACKS
    ]
    has_videos = any(modality == "video" for _, modality in others)
    clips = {key for key, modality in others if modality == "audio"}
    kept = []
    for member in members:
        if member.suffix in AUDIO_TRACKS and (has_videos or member.key in clips):
            extras.add(member.key, f".{member.suffix}")
        else:
            kept.append(member)
    return kept


def group_by_key(members: list[Member]) -> list[Group]:
    groups, latest = [], dict[str, Group]()
    for key, suffix, span, content in members:
        group = latest.get(key)
        if group is None or suffix in group.spans:  # A key may come twice.
            group = latest[key] = Group(key)
            groups.append(group)
        group.spans[suffix] = span
        if content is not None:
            group.sidecars[suffix] = content
    return groups


def as_samples(groups: list[Group], extras: Extras) -> list[Group]:
    """One group for each sample. A key may hold dots, so only its neighbours show where it ends."""
    owners = _join_by_stem(groups)
    groups = [group for group in groups if group.spans]
    owners = {x.key: x for x in groups if x.has_media} | owners
    tails = list(_tails(groups, owners))
    usual = Counter(tail for _, _, tail in tails)
    samples = len(groups) - len(tails)
    for group, owner, tail in tails:
        # Any two signs: `take 2.1.flac` beside `take 2.flac` may just have lost its caption.
        is_usual = usual[tail] > max(1, samples // 2)
        if is_usual + bool(owner.sidecars) + any(map(str.isalpha, tail)) >= 2:
            for suffix in group.spans:
                extras.add(group.key.removesuffix(tail), f"{tail}.{suffix}")
            group.spans = {}
    groups = [group for group in groups if group.spans]
    for group in groups:
        _pass_over_second_files(group, extras)
    return groups


def _join_by_stem(groups: list[Group]) -> dict[str, Group]:
    """Joins `7.caption.txt` to `7.image.jpg`, as webdataset does, where neither has a partner.

    Returns the joined groups by their stems, where no other file could as well be the sample.
    """
    orphans = [group for group in groups if not group.has_media]
    bare: dict[str, list[Group]] = {}
    for group in groups if orphans else ():
        if group.has_media and not group.sidecars:
            bare.setdefault(group.stem, []).append(group)
    complete = {group.key for group in groups if group.has_media and group.sidecars}
    joined = {}
    for orphan in (x for x in orphans if x.stem in bare):
        rivals = bare[orphan.stem]
        # Beside 7.jpg and 7.txt, 7.ocr.txt is no caption of 7.mask.png.
        if orphan.stem in complete and orphan.key != orphan.stem:
            rivals = [x for x in rivals if orphan.key.startswith(f"{x.key}.")]
        if not rivals:
            continue
        owner = max(rivals, key=lambda x: (x.key == x.stem, x.is_main))
        if not owner.spans.keys() & orphan.spans.keys():
            owner.spans |= orphan.spans
            owner.sidecars |= orphan.sidecars
            orphan.spans = {}
            if owner.stem not in complete and (owner.is_main or len(rivals) == 1):
                joined[owner.stem] = owner
    return joined


def _tails(groups: list[Group], owners: dict[str, Group]) -> Iterator[tuple[Group, Group, str]]:
    """Each incomplete group whose key goes on from another's, that other, and the rest."""
    for group in groups:
        if group.has_media and group.sidecars:
            continue
        key, start = group.key, len(group.stem)
        ends = [at for at in range(start, len(key)) if key[at] == "."] + [len(key)]
        found = (x for x in ends if owners.get(key[:x], group) is not group)
        if (end := next(found, len(key))) < len(key):
            yield group, owners[key[:end]], key[end:]


def _pass_over_second_files(group: Group, extras: Extras) -> None:
    """Of `7.jpg` and `7.png`, the first is read."""
    seen = set()
    for suffix in group.spans:
        if (modality := media_suffixes().get(suffix)) and modality in seen:
            extras.add(group.key, f".{suffix}")
        seen.add(modality)
