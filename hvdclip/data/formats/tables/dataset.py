"""Data that is a list of rows: tables of files or of texts, and files of annotations."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import posixpath
from collections import Counter
from collections.abc import Iterator
from typing import Any

from hvdclip.data.dataset import Dataset
from hvdclip.data.formats.base import Request
from hvdclip.data.formats.frame_folders import frame_paths, read_frames
from hvdclip.data.formats.sidecars import Notes, assemble, has_texts
from hvdclip.data.formats.tables.columns import Record
from hvdclip.data.formats.tables.indexing import passed_over
from hvdclip.data.formats.tables.media import FromBase, Locator, MediaFinder
from hvdclip.data.formats.tables.split_column import choose_split, rows_by_split
from hvdclip.data.index.cache import digest_of
from hvdclip.data.index.catalog import Catalog
from hvdclip.data.index.inventory import Inventory
from hvdclip.data.index.spot_checks import content_digest, spread
from hvdclip.data.index.stats import number_classes
from hvdclip.data.io.retries import NoSuchData
from hvdclip.data.io.schemes import storage_for
from hvdclip.data.io.storage import Storage, is_url
from hvdclip.data.modalities.registry import find_modality, modality_of
from hvdclip.data.sample import BadSample, Content, Sample

_SHOWN_COLUMNS = 12
_SHOWN_WARNINGS = 5


class TableDataset(Dataset):
    def __init__(self, request: Request, scanner: Any, finder: MediaFinder | None = None) -> None:
        """A `Scanner` that counts rows by split has a field `split`, to select one."""
        files, companions = request.files, request.companions()
        self._timeout = request.config.remote_timeout
        self._catalog = whole = Catalog(files, scanner)
        split, warnings = choose_split(whole.stats, request.split, files[0].path)
        if split and len(rows_by_split(whole.stats)) > 1:
            self._catalog = Catalog(files, dataclasses.replace(scanner, split=split))
        stats = self._catalog.stats
        self._unit = stats.details["unit"]
        # Every split numbers the classes alike.
        names = companions.classes or stats.details.get("classes", ())
        classes, self._numbers = number_classes(whole.stats.labels, names, files[0].path)
        self._locator, found = self._find_files(finder or MediaFinder(request))
        if request.config.media_root and not found:
            warnings.append(
                f"--media-root does not apply to {files[0].path}, which names no files."
            )
        if stats.counts["unknown"]:  # Frame folders, or names without a suffix.
            by_suffix = Counter(filter(None, map(modality_of, found)))
            if modality := max(by_suffix, key=by_suffix.__getitem__, default=request.modality):
                stats.counts[modality] += stats.counts["unknown"]
        count = f"{len(files):,} files, each a " if len(files) > 1 else ""
        self.info = stats.info(
            layout=f"{count}{stats.details['format']}",
            modality=stats.modality(request.modality),
            fingerprint="",
            has_texts=has_texts(stats, len(self), bool(classes)),
            classes=classes,
            templates=companions.templates,
            listed_files=len(files),
            columns={role: tuple(x) for role, x in stats.details.get("columns", {}).items()},
            remarks=tuple(self._remarks(found, rows_by_split(whole.stats), split)),
            split=split,
        )
        self._frames = find_modality(self.info.modality).frame_modality
        key = self._catalog.fingerprint, [x.path for x in files], self._locator.key()
        is_local, witness = not all(map(is_url, found)), next(filter(is_url, found), None)
        self._inventory = Inventory(
            key,
            self._paths if is_local else None,
            (self._storage(witness), witness) if witness else None,
        )
        self.info = dataclasses.replace(
            self.info,
            fingerprint=digest_of(self._catalog.fingerprint, classes, content_digest(self)),
            missing_files=self._inventory.missing,
            warnings=(
                *_first_few(self.info.warnings),
                *passed_over(stats, files[0].path),
                *warnings,
            ),
        )

    def _remarks(
        self, found: list[str], rows: dict[str, int], split: str | None
    ) -> Iterator[tuple[str, str]]:
        details = self._catalog.stats.details
        if not details.get("has_header", True):
            yield "header", "none, so the columns are numbered from 1"
        if unused := details.get("unused"):
            yield (
                "not read",
                ", ".join(unused[:_SHOWN_COLUMNS]) + ", ..." * (len(unused) > _SHOWN_COLUMNS),
            )
        if found:
            yield "files", f"such as {found[0].partition('?')[0]}"
        if rows:
            counts = ", ".join(f"{name} {count:,}" for name, count in rows.items())
            yield "split", f"{split or 'all'} (rows: {counts})"

    def __len__(self) -> int:
        return len(self._catalog)

    def locate(self, index: int) -> tuple[str, str]:
        file, record, _ = self._catalog.read(index)
        return file.path, f"{self._unit} {record['row']}"

    def key_of(self, index: int) -> str:
        record = self._catalog.read(index)[1]
        return record.get("key") or record.get("file") or super().key_of(index)

    def read(self, index: int) -> Sample:
        file, record, attachment = self._catalog.read(index)
        if "bad" in record:
            raise BadSample(record["bad"])
        if self.info.has_questions and "question" not in record:
            raise BadSample("the question is empty. Write one, or remove the row.")
        content: Content = record.get("text", attachment)
        if _names_a_file(record):
            path = self._locator.path(file.path, record["file"])
            content = self._inventory.read(path, lambda: self._read_file(path))
        key = record.get("key") or record.get("file")
        key = key or f"{posixpath.basename(file.path)}:{record['row']}"
        notes = Notes(tuple(record.get("texts", ())), tuple(record.get("labels", ())))
        sample = assemble(key, content, notes, self.info, self._numbers)
        if self._unit == "image":
            return dataclasses.replace(sample, image_id=record["row"])
        if not record.keys() & {"negatives", "score", "question"}:
            return sample
        number = record.get("question_id")
        return dataclasses.replace(
            sample,
            negatives=tuple(record.get("negatives", ())),
            score=record.get("score"),
            question=record.get("question", ""),
            question_id=index if number == "" else number,
            answers=tuple(record.get("answers", ())),
        )

    def _storage(self, path: str) -> Storage:
        return storage_for(path, self._timeout)

    def _paths(self) -> Iterator[str]:
        for file, record, _ in map(self._catalog.read, range(len(self))):
            if not _names_a_file(record):
                continue
            with contextlib.suppress(BadSample):
                path = self._locator.path(file.path, record["file"])
                if (frames := self._frames_at(path)) and os.path.isdir(path):
                    yield from frame_paths(self._storage(path), path, frames)
                else:
                    yield path

    def _frames_at(self, path: str) -> str | None:
        """The modality of the frames, if this may be a folder of them."""
        return None if not self._frames or modality_of(path) else self._frames

    def _read_file(self, path: str) -> Content:
        storage = self._storage(path)
        if frames := self._frames_at(path):
            found = storage.find(path)
            if found and found.is_folder:
                return read_frames(storage, path, frames)
        return storage.read_file(path)

    def _find_files(self, finder: MediaFinder) -> tuple[Locator, list[str]]:
        """How to find the files that the rows name, and some that are there."""
        records = map(self._catalog.read, spread(len(self)))
        rows = [(file.path, x) for file, x, _ in records if _names_a_file(x)]
        if not rows:
            return FromBase(""), []
        named = [(table, record["file"]) for table, record in rows]
        locator, found = finder.locate(named, self._catalog.stats.details.get("folders", ()))
        if not found:
            table, first = rows[0]
            raise NoSuchData(
                f"{table}, {self._unit} {first['row']}: there is no file {first['file']}, nor any "
                f"of the others tried. {finder.advice()}"
            )
        self.remote = is_url(found[0])
        return locator, found


def _first_few(warnings: tuple[str, ...]) -> list[str]:
    """Each of a thousand tables may give the same one."""
    more = len(warnings) - _SHOWN_WARNINGS
    return [*warnings[:_SHOWN_WARNINGS], *[f"there are {more:,} more such warnings."] * (more > 0)]


def _names_a_file(record: Record) -> bool:
    return "file" in record and "embedded" not in record
