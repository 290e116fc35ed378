"""Loose files: class folders, and images with captions beside them as img2dataset writes them."""

from __future__ import annotations

import dataclasses
import functools
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from hvdclip.data.class_names import match_by_id
from hvdclip.data.dataset import Dataset
from hvdclip.data.formats.base import Format, Request
from hvdclip.data.formats.companions import Companions, find_companions
from hvdclip.data.formats.frame_folders import frame_paths, read_frames
from hvdclip.data.formats.shard_members import AUDIO_TRACKS
from hvdclip.data.formats.sidecars import (
    FLAGS,
    Sidecars,
    assemble,
    check_sidecar_size,
    has_texts,
    split_member,
)
from hvdclip.data.formats.splits import split_folders, split_of
from hvdclip.data.index.cache import IndexWriter, digest_of
from hvdclip.data.index.catalog import Catalog
from hvdclip.data.index.inventory import Inventory, unreadable_file
from hvdclip.data.index.spot_checks import content_digest
from hvdclip.data.index.stats import DatasetStats, number_classes, sorted_classes
from hvdclip.data.io.names import SIDECARS, is_paperwork, split_suffix
from hvdclip.data.io.storage import File, Storage
from hvdclip.data.mixture import Mixture
from hvdclip.data.modalities.registry import find_modality, modality_names, modality_of
from hvdclip.data.sample import Content, Sample
from hvdclip.outages import Result

Entry = tuple[str, dict[str, str]]  # A sample's path, and its sidecars' paths by suffix.
_NAMED = 5
# A dataset keeps all its files in one of these, and says elsewhere what they show.
_CONTAINERS = re.compile(
    r".*(images?|imgs?|jpe?gs?|photos|pictures|audios?|wavs?|clips|videos?|data)"
)


class FolderFormat(Format):
    name = noun = "folder"
    opens_folders = True
    flags = FLAGS

    def open(self, request: Request) -> Dataset:
        folders = [FolderDataset(request, folder.path) for folder in request.files]
        filled = [folder for folder in folders if len(folder)] or folders
        return filled[0] if len(filled) == 1 else Mixture(filled)


class _Unread:
    """Counts the files that are neither samples nor their captions or labels."""

    def __init__(self) -> None:
        self._suffixes, self._first = Counter[str](), list[str]()

    def add(self, name: str) -> None:
        self._suffixes[split_suffix(name)[1][:12]] += 1
        self._first += [name] * (len(self._first) < _NAMED)

    def describe(self) -> str:
        kinds = (
            f"{n:,} {f'.{x}' if x else 'without a suffix'}"
            for x, n in self._suffixes.most_common(_NAMED)
        )
        count = self._suffixes.total()
        return f"{count:,} file(s) ({', '.join(kinds)}), such as {', '.join(self._first)}" * (
            count > 0
        )


@dataclass(frozen=True)
class FolderScanner:
    """A record is an `Entry`, relative to the folder. A frame folder's path ends in a slash."""

    storage: Storage = field(repr=False)
    sidecars: Sidecars
    wanted: str | None
    encoding: str | None
    """That of `sidecars`, whose repr leaves it out."""

    def __call__(self, file: File, writer: IndexWriter) -> DatasetStats:
        modality, frames = self._detect_modality(file.path)
        stats, folders, unread = DatasetStats(), set[str](), _Unread()
        for name, beside in self._entries(file.path, modality, frames, unread):
            stats.counts[modality] += 1
            folders.add(_top_folder(name))
            needed = {suffix: beside[suffix] for suffix in self.sidecars.needed(beside)}
            read = functools.partial(_scan_sidecar, self.storage, file.path, needed)
            self.sidecars.tally(stats, needed, read)
            writer.add([name, needed])
        stats.details["folders"] = sorted(folders)
        stats.details["unread"] = unread.describe()
        return stats

    def _detect_modality(self, root: str) -> tuple[str, str | None]:
        """The modality to read, and that of its frames if each sample is a folder of them."""
        files, captioned = Counter[str](), Counter[str]()
        for _, names in self.storage.walk(root):
            beside = _sidecars_by_key("", names)
            videos = {split_suffix(x)[0] for x in names if modality_of(x) == "video"}
            for name in names:
                if modality := modality_of(name):
                    if modality == self.wanted:
                        return modality, None
                    # video2dataset keeps each video's audio track beside it.
                    if split_suffix(name)[1] in AUDIO_TRACKS and split_suffix(name)[0] in videos:
                        continue
                    files[modality] += 1
                    captioned[modality] += split_suffix(name)[0] in beside
        frames = find_modality(self.wanted).frame_modality if self.wanted else None
        if self.wanted and frames and files[frames]:
            return self.wanted, frames
        return max(modality_names(), key=lambda x: (captioned[x], files[x])), None

    def _entries(
        self, root: str, modality: str, frames: str | None, unread: _Unread
    ) -> Iterator[Entry]:
        above: dict[str, dict[str, str]] = {}
        for prefix, names in self.storage.walk(root):
            beside = _sidecars_by_key(prefix, names)
            if frames:
                above |= beside
                if prefix and any(modality_of(name) == frames for name in names):
                    yield prefix, above.pop(prefix[:-1], {})
                continue
            keys = {split_suffix(name)[0] for name in names if modality_of(name) == modality}
            for name in names:
                key, suffix = split_member(name)
                if modality_of(name) == modality:
                    yield prefix + name, beside.get(prefix + split_suffix(name)[0], {})
                elif not (suffix in SIDECARS and key in keys) and not is_paperwork(name):
                    unread.add(prefix + name)


def _sidecars_by_key(prefix: str, names: list[str]) -> dict[str, dict[str, str]]:
    beside: dict[str, dict[str, str]] = {}
    for name in names:
        key, suffix = split_member(name)
        if suffix in SIDECARS:
            beside.setdefault(prefix + key, {})[suffix] = prefix + name
    return beside


def _top_folder(name: str) -> str:
    folder, slash, _ = name.rstrip("/").partition("/")
    return folder if slash else ""


def _scan_sidecar(storage: Storage, root: str, names: dict[str, str], suffix: str) -> bytes:
    try:
        return _read_sidecar(storage, f"{root}/{names[suffix]}")
    except OSError as error:
        raise unreadable_file(names[suffix], error) from None


def _read_sidecar(storage: Storage, path: str) -> bytes:
    content = storage.read_file(path)
    check_sidecar_size(len(content))
    return content


def _read_content(storage: Storage, path: str) -> Content:
    return storage.read_file(path)


def _folders_are_classes(stats: DatasetStats, samples: int) -> bool:
    folders = stats.details["folders"]
    if stats.labels or not any(folders):
        return False
    if len(folders) == 1 and _CONTAINERS.fullmatch(folders[0].lower()):
        return False
    if not has_texts(stats, samples, labelled=len(folders) > 1):
        return True
    # Captioned files are often kept in one folder, or in numbered ones, for tidiness alone.
    return len(folders) > 1 and all(folders) and not all(map(str.isdecimal, folders))


class FolderDataset(Dataset):
    def __init__(self, request: Request, root: str) -> None:
        storage, modality = request.storage, request.modality
        companions = find_companions(storage, root, request.config.encoding)
        self.remote, self._storage, self._root = storage.remote, storage, root
        self._sidecars = companions.sidecars(request.config)
        # Unless the user says which, the model's modality matters only where another is commoner.
        self._catalog = self._index(modality if request.config.modality else None)
        if modality and not self._catalog.stats.counts[modality]:
            self._catalog = self._index(modality)
        stats = self._catalog.stats
        folders = [name for name in stats.details["folders"] if name]
        self._by_folder = _folders_are_classes(stats, len(self))
        if self._by_folder:
            classes, self._numbers = self._folder_classes(folders, companions)
        else:
            classes, self._numbers = number_classes(stats.labels, companions.classes, root)
        texts = has_texts(stats, len(self), bool(classes))
        kind = "class folders" if self._by_folder else "a folder"
        found = find_modality(stats.modality(modality))
        self._frames = found.frame_modality or ""
        self.info = stats.info(
            layout=f"{kind} of {found.plural}{' with captions' * texts}",
            modality=found.name,
            fingerprint="",
            has_texts=texts,
            classes=classes,
            templates=companions.templates,
            listed_files=len(self),
        )
        key = self._catalog.fingerprint, root
        self._inventory = Inventory(key, None if self.remote else self._paths, all_listed=True)
        fingerprint = digest_of(self._catalog.fingerprint, classes, content_digest(self))
        missing = self._inventory.missing
        self.info = dataclasses.replace(
            self.info,
            fingerprint=fingerprint,
            missing_files=missing,
            warnings=(*self.info.warnings, *self._warnings(stats, folders)),
        )

    def _index(self, modality: str | None) -> Catalog:
        storage, sidecars = self._storage, self._sidecars
        scanner = FolderScanner(storage, sidecars, modality, sidecars.encoding)
        catalog = Catalog([folder := storage.folder(self._root)], scanner)
        if not self.remote and (now := storage.folder(self._root)) != folder:
            return Catalog([now], scanner)  # A part may have been away during the scan.
        return catalog

    def _warnings(self, stats: DatasetStats, folders: list[str]) -> Iterator[str]:
        if unread := stats.details["unread"]:
            yield f"{self._root}: passed over {unread}. To read a table, give its own path."
        if len(folders) == 1 and not (self.info.has_texts or stats.labels):
            yield (
                f"all the files of {self._root} are in the one folder {folders[0]}. If that holds "
                "a folder for each class, give its own path."
            )
        yield from self._sidecars.unused_keys(stats, self._root)

    def _folder_classes(
        self, folders: list[str], companions: Companions
    ) -> tuple[tuple[str, ...], dict[str, int]]:
        """The classes of all the splits together, so that each split numbers them alike."""
        names = set(folders)
        above, own = posixpath.split(self._root)
        if split_of(own):
            for split in split_folders(self._storage.list_folder(above)[0]):
                theirs = self._storage.list_folder(f"{above}/{split}")[0]
                if names.intersection(theirs):  # An unlabelled test split may have test/images.
                    names.update(theirs)
        if by_id := match_by_id(companions.classes, names):
            return by_id
        ordered = sorted_classes(names)
        if names <= set(companions.classes):
            ordered = list(companions.classes)
        renamed = companions.classes if len(companions.classes) == len(ordered) else ordered
        return tuple(renamed), {name: number for number, name in enumerate(ordered)}

    def __len__(self) -> int:
        return len(self._catalog)

    def locate(self, index: int) -> tuple[str, str]:
        return self._root, self._catalog.read(index)[1][0]

    def _paths(self) -> Iterator[str]:
        for _, (name, beside), _ in map(self._catalog.read, range(len(self))):
            path = f"{self._root}/{name}"
            if name.endswith("/"):
                yield from frame_paths(self._storage, path[:-1], self._frames)
            else:
                yield path
            yield from (f"{self._root}/{x}" for x in beside.values())

    def _read_file(self, name: str, read: Callable[[Storage, str], Result]) -> Result:
        path = f"{self._root}/{name}".rstrip("/")
        return self._inventory.read(path, lambda: read(self._storage, path))

    def read(self, index: int) -> Sample:
        name, beside = self._catalog.read(index)[1]
        frames = functools.partial(read_frames, frames=self._frames)
        content = self._read_file(name, frames if name.endswith("/") else _read_content)
        notes = self._sidecars.parse({x: self._read_file(beside[x], _read_sidecar) for x in beside})
        if self._by_folder:
            notes = notes._replace(labels=(_top_folder(name),))
        return assemble(name.rstrip("/"), content, notes, self.info, self._numbers)
