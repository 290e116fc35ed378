"""What a data format is: how its files are found and recognised, and how they are opened."""

from __future__ import annotations

import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hvdclip.config.data import ReadConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.formats.companions import Companions, find_companions
from hvdclip.data.io.storage import File, Storage


@dataclass(frozen=True)
class Listing:
    """The names in one folder."""

    folders: list[str]
    files: list[str]
    files_in: Callable[[str], list[str]]
    """The files of one of `folders`."""


@dataclass(frozen=True)
class Request:
    """What is to be opened as one dataset."""

    storage: Storage
    files: Sequence[File]
    """Either all files or all folders. The first chose the format."""
    config: ReadConfig
    split: str | None
    """Already applied to the names of files and folders; for formats that hold splits inside."""
    modality: str | None
    """The one to prefer, where the data holds several."""
    folder: str | None = None
    """The folder that the user gave, if the files were found in one."""

    def companions(self) -> Companions:
        """The class names and templates that lie beside the first file."""
        return find_companions(
            self.storage, posixpath.dirname(self.files[0].path), self.config.encoding
        )


class Format(ABC):
    """`formats.finding` asks the formats in the registry's order, and the first to answer wins.

    A format that lists its samples in files needs only a `Scanner` that turns them into rows:
    `TableDataset` does the rest. `coco` is a short example.
    """

    name: str
    """Its value of `--dataset-type`."""
    also_under: tuple[str, ...] = ()
    """Other values of `--dataset-type` under which it is recognised too."""
    noun: str
    """What messages call one of its files."""
    opens_folders: bool = False
    """It is given folders, and not files. One that it `recognises` is searched no further."""
    flags: frozenset[str] = frozenset()
    """The fields of `ReadConfig` that it obeys, of those that only some formats do.

    In place of `columns`, it may name single roles.
    """

    def recognises(self, storage: Storage, file: File) -> bool:
        """Whether it should read this file or folder, where nobody named a format."""
        return False

    def pick(self, listing: Listing) -> list[str]:
        """Those of a folder's files that it reads, of all splits, as paths from that folder."""
        return []

    def belong_together(self, names: Sequence[str]) -> bool:
        """Whether picked files of one split are parts of one dataset: here, if numbered alike."""
        return len({re.sub(r"-[0-9a-f]{16}|\d+", "", name) for name in names}) == 1

    def is_part(self, name: str) -> bool:
        """Whether a file of this name shows that a dataset is spread over sibling folders."""
        return False

    @abstractmethod
    def open(self, request: Request) -> Dataset:
        """Raises `UserError` for files that it cannot read. Each worker calls it on its own."""
