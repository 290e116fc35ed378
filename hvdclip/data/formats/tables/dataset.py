"""Data that is a list of rows: tables of files or of texts, and COCO and VQA annotations."""

from __future__ import annotations

import dataclasses
import os
import posixpath
from collections.abc import Iterator, Sequence

from hvdclip.data.dataset import Dataset
from hvdclip.data.formats.base import Request
from hvdclip.data.formats.frame_folders import frame_paths, read_frames
from hvdclip.data.formats.sidecars import Notes, assemble, has_texts
from hvdclip.data.formats.tables.columns import Record
from hvdclip.data.index.cache import digest_of
from hvdclip.data.index.catalog import Catalog, Scanner
from hvdclip.data.index.inventory import Inventory
from hvdclip.data.index.spot_checks import content_digest, map_waiting, spread
from hvdclip.data.index.stats import number_classes
from hvdclip.data.io.retries import NoSuchData
from hvdclip.data.io.schemes import storage_for
from hvdclip.data.io.storage import File, Storage, is_url
from hvdclip.data.modalities.registry import find_modality, modality_of
from hvdclip.data.sample import BadSample, Content, Sample


class TableDataset(Dataset):
    def __init__(self, request: Request, scanner: Scanner) -> None:
        files, modality, companions = request.files, request.modality, request.companions()
        self._timeout = request.config.remote_timeout
        self._catalog = Catalog(files, scanner)
        stats = self._catalog.stats
        self._unit = stats.details["unit"]
        names = companions.classes or stats.details.get("classes", ())
        classes, self._numbers = number_classes(stats.labels, names, files[0].path)
        if modality and stats.counts["unknown"]:  # Frame folders, or files without a suffix.
            stats.counts[modality] += stats.counts["unknown"]
        count = f"{len(files):,} files, each a " if len(files) > 1 else ""
        columns = f" ({stats.details['columns']})" if "columns" in stats.details else ""
        self.info = stats.info(
            layout=f"{count}{stats.details['format']}{columns}",
            modality=stats.modality(modality),
            fingerprint="",
            has_texts=has_texts(stats, len(self), bool(classes)),
            classes=classes,
            templates=companions.templates,
            listed_files=len(files),
        )
        self._frames = find_modality(self.info.modality).frame_modality
        self._base, found = self._find_base(stats.details.get("folders", ()))
        key = self._catalog.fingerprint, [x.path for x in files], self._base
        is_local, witness = not all(map(is_url, found)), next(filter(is_url, found), None)
        self._inventory = Inventory(
            key,
            self._paths if is_local else None,
            (self._storage(witness), witness) if witness else None,
        )
        fingerprint = digest_of(self._catalog.fingerprint, classes, content_digest(self))
        missing = self._inventory.missing
        self.info = dataclasses.replace(self.info, fingerprint=fingerprint, missing_files=missing)

    def __len__(self) -> int:
        return len(self._catalog)

    def locate(self, index: int) -> tuple[str, str]:
        file, record, _ = self._catalog.read(index)
        return file.path, f"{self._unit} {record['row']}"

    def read(self, index: int) -> Sample:
        file, record, attachment = self._catalog.read(index)
        if "bad" in record:
            raise BadSample(record["bad"])
        if self.info.has_questions and "question" not in record:
            raise BadSample("the question is empty. Write one, or remove the row.")
        content: Content = record.get("text", attachment)
        if _names_a_file(record):
            path = self._resolve(file, record, self._base)
            content = self._inventory.read(path, lambda: self._read_file(path))
        key = record.get("file") or f"{posixpath.basename(file.path)}:{record['row']}"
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

    def _resolve(self, table: File, record: Record, base: str) -> str:
        root = posixpath.dirname(table.path)
        for part in [base] if base.startswith("/") else filter(None, base.split("/")):
            root = posixpath.dirname(root) if part == ".." else posixpath.join(root, part)
        name = record["file"]
        if is_url(name):
            return name
        path = posixpath.join(root, os.path.expanduser(name).removeprefix("./"))
        if "\\" in name and not os.path.exists(path):  # Written on Windows.
            path = posixpath.join(root, name.replace("\\", "/").removeprefix("./"))
        return path

    def _paths(self) -> Iterator[str]:
        for file, record, _ in map(self._catalog.read, range(len(self))):
            if _names_a_file(record):
                path = self._resolve(file, record, self._base)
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

    def _find_base(self, folders: Sequence[str]) -> tuple[str, list[str]]:
        """Where relative paths start, which is the first candidate under which most of them exist,
        and some that do."""
        rows = [self._catalog.read(index)[:2] for index in spread(len(self))]
        rows = [(file, x) for file, x in rows if _names_a_file(x)]
        if not rows:
            return "", []
        table, first = rows[0]
        self.remote = is_url(self._resolve(table, first, ""))
        found: dict[str, list[str]] = {}
        for base in ["", *([] if is_url(table.path) else [os.getcwd()]), *folders, "images", ".."]:
            paths = [self._resolve(*row, base) for row in rows]
            files = map_waiting(lambda x: self._storage(x).find(x), paths, self.remote)
            found[base] = [file.path for file in files if file]
            if len(found[base]) == len(rows):
                break
        best = max(found, key=lambda x: len(found[x]))
        if not found[best]:
            raise NoSuchData(
                f"{table.path}, {self._unit} {first['row']}: there is no file "
                f"{first['file']}, nor any of the others tried. Paths must be absolute, or start "
                "from the table's folder or the working directory."
            )
        return best, found[best]


def _names_a_file(record: Record) -> bool:
    return "file" in record and "embedded" not in record
