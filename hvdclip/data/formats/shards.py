"""Tar shards, read in place: webdataset, img2dataset, MetaCLIP, CLAP and CLIP_benchmark."""

from __future__ import annotations

import hashlib
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from hvdclip.data.dataset import BLOCK, Dataset
from hvdclip.data.formats.base import Format, Listing, Request
from hvdclip.data.formats.companions import find_companions
from hvdclip.data.formats.shard_members import (
    AUDIO_TRACKS,
    Extras,
    Group,
    Member,
    Span,
    as_samples,
    group_by_key,
    warn_of_extras,
    without_audio_tracks,
)
from hvdclip.data.formats.sidecars import (
    FLAGS,
    MAX_SIDECAR_BYTES,
    Sidecars,
    assemble,
    check_sidecar_size,
    has_texts,
    split_member,
)
from hvdclip.data.index.cache import IndexWriter, digest_of
from hvdclip.data.index.catalog import Catalog
from hvdclip.data.index.stats import DatasetStats, number_classes
from hvdclip.data.io import tar
from hvdclip.data.io.names import SIDECARS, is_litter
from hvdclip.data.io.readahead import BlockCache
from hvdclip.data.io.storage import File, Storage
from hvdclip.data.modalities.registry import find_modality, media_suffixes
from hvdclip.data.sample import MAX_FILE_BYTES, BadSample, Sample, check_file_size
from hvdclip.errors import UserError

_WITNESS_BYTES = 1 << 16  # So much of each image, audio clip or video enters the fingerprint.
_MAX_GAP = 1 << 16  # Members further apart than this are read one by one.
_MAX_BLOCK_BYTES = MAX_FILE_BYTES // 4
_SHARD = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz)(\?.*)?$", re.IGNORECASE)


def is_shard(name: str) -> bool:
    return bool(_SHARD.search(name))


class ShardFormat(Format):
    name, noun = "webdataset", ".tar shard"
    flags = FLAGS

    def recognises(self, storage: Storage, file: File) -> bool:
        return is_shard(file.path) or (
            file.size > 512 and storage.read_range(file, 257, 5) == b"ustar"
        )

    def pick(self, listing: Listing) -> list[str]:
        shards = list(filter(is_shard, listing.files))
        # A shard that was unpacked beside its compressed self counts once.
        return [
            x for x in shards if x.lower().endswith(".tar") or _SHARD.sub(".tar", x) not in shards
        ]

    def belong_together(self, names: Sequence[str]) -> bool:
        return True

    def is_part(self, name: str) -> bool:
        return is_shard(name)

    def open(self, request: Request) -> Dataset:
        return ShardDataset(request)


@dataclass(frozen=True)
class ShardScanner:
    """A record is [key, {suffix: [offset, size]}]."""

    storage: Storage = field(repr=False)
    sidecars: Sidecars
    encoding: str | None
    """That of `sidecars`, whose repr leaves it out."""

    def __call__(self, file: File, writer: IndexWriter) -> DatasetStats:
        stats, extras = DatasetStats(), Extras()
        members, cut = self._gather(file, extras, writer)
        groups = group_by_key(members)
        groups = as_samples(
            _intact_groups(groups, split_member(cut.name)[0]) if cut else groups, extras
        )
        extras.record(stats, file.path)
        if cut:
            stats.warnings.append(
                f"{file.path} is cut short or damaged at byte {cut.position:,}: only its first "
                f"{len(groups):,} samples are used. Copy or download it again."
            )
        for group in groups:
            for modality in {media_suffixes()[x] for x in group.spans if x in media_suffixes()}:
                stats.counts[modality] += 1
            self.sidecars.tally(stats, group.sidecars, group.sidecars.__getitem__)
            needed = self.sidecars.needed(group.spans)
            writer.add(
                [
                    group.key,
                    {x: y for x, y in group.spans.items() if x in media_suffixes() or x in needed},
                ]
            )
        return stats

    def _gather(
        self, file: File, extras: Extras, writer: IndexWriter
    ) -> tuple[list[Member], tar.TarCut | None]:
        members, tracks, cut = [], {}, None
        try:
            for member, head in self._read_members(file, extras):
                members.append(member)
                if member.suffix in AUDIO_TRACKS:  # It enters the fingerprint only if it is used.
                    tracks[member.span] = hashlib.sha256(head).digest()
                else:
                    writer.witness(head)
        except tar.TarCut as error:
            cut = error
        if tracks:
            members = without_audio_tracks(members, extras)
            writer.witness(b"".join(tracks[x.span] for x in members if x.suffix in AUDIO_TRACKS))
        return members, cut

    def _read_members(self, file: File, extras: Extras) -> Iterator[tuple[Member, bytes]]:
        """Those of a known kind, each with its first bytes."""
        with self.storage.open(file) as stream:
            for name, offset, size in tar.members(stream, file):
                if is_litter(name):
                    continue
                key, suffix = split_member(name)
                is_known = suffix in media_suffixes() or suffix in SIDECARS
                if not is_known or (suffix == "npy" and not self.sidecars.multi_hot):
                    extras.add(key, name[len(key) :])
                    continue
                keep = suffix in SIDECARS and size <= MAX_SIDECAR_BYTES
                stream.seek(offset)
                head = stream.read(size if keep else min(size, _WITNESS_BYTES))
                yield Member(key, suffix, (offset, size), head if keep else None), head


def _intact_groups(groups: list[Group], cut_key: str) -> list[Group]:
    """Without the samples that lost a member to the cut, as far as the first one tells."""
    usual = groups[0].roles if len(groups) > 1 else set()
    intact = [group for group in groups if group.key != cut_key]
    while intact and (intact[-1].roles < usual or len(intact[-1].spans) == len(groups) == 1):
        intact.pop()
    return intact


class ShardDataset(Dataset):
    def __init__(self, request: Request) -> None:
        storage, files, config = request.storage, request.files, request.config
        companions = find_companions(storage, posixpath.dirname(files[0].path), config.encoding)
        self.remote = storage.remote
        self._sidecars = companions.sidecars(config)
        self._catalog = Catalog(files, ShardScanner(storage, self._sidecars, config.encoding))
        self._cache = BlockCache(config.remote_cache_mb << 20)
        stats = self._catalog.stats
        modality = stats.modality(request.modality)
        if len(self) and not stats.counts[modality]:
            raise UserError(
                f"{files[0].path} holds no images, audio or videos. A sample is a member such "
                "as 0001.jpg, 0001.flac or 0001.mp4, with 0001.txt, 0001.json or 0001.cls."
            )
        # Labels that only a few samples have are some other field of their metadata.
        labelled = stats.counts["labels"] > len(self) // 2 or not stats.counts["texts"]
        classes, self._numbers = number_classes(
            stats.labels if labelled else (), companions.classes, files[0].path
        )
        self.info = stats.info(
            layout=f"{len(files):,} {'CLIP_benchmark' if companions.benchmark else 'tar'} shard(s)",
            modality=modality,
            fingerprint=digest_of(
                self._catalog.fingerprint, modality, repr(self._sidecars), classes
            ),
            has_texts=has_texts(stats, len(self), bool(classes)),
            classes=classes,
            multi_label=bool(classes and stats.counts["multi_label"]),
            templates=companions.templates,
            listed_files=len(files),
            warnings=(
                *stats.warnings,
                *warn_of_extras(stats),
                *self._sidecars.unused_keys(stats, files[0].path),
            ),
        )

    def __len__(self) -> int:
        return len(self._catalog)

    def locate(self, index: int) -> tuple[str, str]:
        file, (key, _), _ = self._catalog.read(index)
        return file.path, key

    def share_memory(self, sharers: int) -> None:
        self._cache.capacity //= sharers

    def read(self, index: int) -> Sample:
        _, (key, spans), _ = self._catalog.read(index)
        media = next((x for x in spans if media_suffixes().get(x) == self.info.modality), None)
        if media is None:
            noun = find_modality(self.info.modality).noun
            raise BadSample(f"no {noun} has this name. Add one, or remove the other members.")
        check_file_size(spans[media][1])
        wanted = {suffix: span for suffix, span in spans.items() if suffix not in media_suffixes()}
        for _, size in wanted.values():
            check_sidecar_size(size)
        contents = self._read_members(index, wanted | {media: spans[media]})
        content = contents.pop(media)
        return assemble(key, content, self._sidecars.parse(contents), self.info, self._numbers)

    def _read_members(self, index: int, spans: dict[str, Span]) -> dict[str, bytes]:
        start, end = _extent(spans.values())
        at, data = self._block(index) if self.remote else (0, b"")
        if not at <= start <= end <= at + len(data):
            if end - start > sum(size for _, size in spans.values()) + _MAX_GAP:
                return {x: self._catalog.read_range(index, *span) for x, span in spans.items()}
            at, data = start, self._catalog.read_range(index, start, end - start)
        return {x: data[offset - at : offset - at + size] for x, (offset, size) in spans.items()}

    def _block(self, index: int) -> tuple[int, bytes]:
        """The offset and bytes of the run of neighbours that the shuffle uses close together."""
        catalog, part = self._catalog, self._catalog.part_of(index)
        first = max(index - index % BLOCK, catalog.starts[part])
        last = min(index - index % BLOCK + BLOCK, catalog.starts[part + 1]) - 1
        start, end = _extent([x for i in (first, last) for x in catalog.read(i)[1][1].values()])
        if end - start > _MAX_BLOCK_BYTES:
            return 0, b""
        block = self._cache.get(
            first,
            end - start,
            last + 1 - first,
            lambda: catalog.read_range(index, start, end - start),
        )
        return start, block or b""


def _extent(spans: Any) -> tuple[int, int]:
    starts, ends = [x[0] for x in spans], [x[0] + x[1] for x in spans]
    return min(starts, default=0), max(ends, default=0)
