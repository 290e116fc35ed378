"""Finds and opens tables."""

from __future__ import annotations

from hvdclip.data.dataset import Dataset
from hvdclip.data.formats.base import Format, Listing, Request
from hvdclip.data.formats.tables.dataset import TableDataset
from hvdclip.data.formats.tables.files import FileOptions
from hvdclip.data.formats.tables.head import Head
from hvdclip.data.formats.tables.indexing import HeadScanner, TableScanner
from hvdclip.data.formats.tables.media import MediaFinder
from hvdclip.data.formats.tables.media_roles import choose_file_column
from hvdclip.data.index.catalog import Catalog
from hvdclip.data.io.names import TABLES, split_suffix, table_suffix
from hvdclip.data.modalities.registry import find_modality, modality_of
from hvdclip.errors import UserError

_FILES_TRIED = 8  # For one that is not empty.


class TableFormat(Format):
    name, noun = "csv", "table"
    flags = frozenset(
        ["columns", "media_root", "encoding", "csv_separator", "csv_quotes", "label_separator"]
    )
    scanner = TableScanner

    def pick(self, listing: Listing) -> list[str]:
        files = set(listing.files)

        def is_metadata(name: str) -> bool:
            """img2dataset writes a table of metadata beside each folder."""
            stem = split_suffix(name)[0]
            return stem.isdecimal() and (f"{stem}_stats.json" in files or stem in listing.folders)

        def is_copy(name: str) -> bool:
            """Of a table that lies beside it, unpacked or saved as text."""
            stem, suffix = split_suffix(name)
            return stem in files if suffix == "gz" else suffix == "xlsx" and f"{stem}.csv" in files

        tables = [x for x in listing.files if table_suffix(x) in TABLES]
        if listing.folders or any(map(modality_of, files)):  # It must show that it is about them.
            tables = [x for x in tables if split_suffix(x)[1] != "xlsx"]
        # Kaggle's example of a submission has made-up labels.
        tables = [x for x in tables if not x.lower().startswith("sample_submission")]
        return [x for x in tables if not (is_metadata(x) or is_copy(x) or x.startswith("~$"))]

    def is_part(self, name: str) -> bool:
        return name.endswith(".parquet")

    def open(self, request: Request) -> Dataset:
        config, first = request.config, request.files[0]
        if modality_of(first.path):
            raise UserError(
                f"{first.path} is a single sample. Give its folder, or a table of files."
            )
        roles, finder = config.roles(), MediaFinder(request)
        if roles.get("file"):
            file_column: str | None = roles["file"][0]
        elif (head := first_head(request)).rows:
            wanted = find_modality(request.modality) if request.modality else None
            file_column = choose_file_column(head, roles, wanted, finder.exist)
        else:
            file_column = None
        options = _file_options(request)
        scanner = self.scanner(request.storage, options, roles, file_column, config.label_separator)
        return TableDataset(request, scanner, finder)


def _file_options(request: Request) -> FileOptions:
    config = request.config
    return FileOptions(
        encoding=config.encoding,
        separator=config.csv_separator,
        quotes=config.csv_quotes,
        named=tuple(name for names in config.roles().values() for name in names),
    )


def first_head(request: Request) -> Head:
    scanner = HeadScanner(request.storage, _file_options(request))
    for file in request.files[:_FILES_TRIED]:
        if (head := Head(**Catalog([file], scanner).stats.details)).rows:
            break
    return head
