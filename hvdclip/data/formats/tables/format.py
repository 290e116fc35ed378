"""Finds and opens tables."""

from __future__ import annotations

from hvdclip.data.dataset import Dataset
from hvdclip.data.formats.base import Format, Listing, Request
from hvdclip.data.formats.tables.columns import ColumnNames
from hvdclip.data.formats.tables.dataset import TableDataset
from hvdclip.data.formats.tables.files import TableScanner
from hvdclip.data.io.names import TABLES, split_suffix
from hvdclip.data.modalities.registry import modality_of
from hvdclip.errors import UserError


class TableFormat(Format):
    name, noun = "csv", "table"

    def pick(self, listing: Listing) -> list[str]:
        stems = {name: split_suffix(name) for name in listing.files}

        def is_metadata(stem: str) -> bool:
            """img2dataset writes a table of metadata beside each folder."""
            return stem.isdecimal() and (f"{stem}_stats.json" in stems or stem in listing.folders)

        return [
            x for x, (stem, suffix) in stems.items() if suffix in TABLES and not is_metadata(stem)
        ]

    def is_part(self, name: str) -> bool:
        return name.endswith(".parquet")

    def open(self, request: Request) -> Dataset:
        config, first = request.config, request.files[0]
        if modality_of(first.path):
            raise UserError(
                f"{first.path} is a single sample. Give its folder, or a table of files."
            )
        names = ColumnNames(
            file=config.csv_img_key,
            caption=config.csv_caption_key,
            label=config.csv_label_key,
            label_separator=config.label_separator,
            modality=request.modality,
        )
        return TableDataset(request, TableScanner(request.storage, names, config.csv_separator))
