"""What img2dataset writes with `--output_format parquet`: a row for each address that it tried."""

from __future__ import annotations

from dataclasses import dataclass

from hvdclip.data.formats.base import Listing
from hvdclip.data.formats.tables.columns import Columns
from hvdclip.data.formats.tables.format import TableFormat
from hvdclip.data.formats.tables.indexing import TableScanner, pass_over
from hvdclip.data.formats.tables.jsonl import Rows
from hvdclip.data.index.stats import DatasetStats
from hvdclip.data.io.names import split_suffix
from hvdclip.data.io.storage import File, Storage
from hvdclip.data.sample import BadSample


@dataclass(frozen=True)
class DownloadScanner(TableScanner):
    def select(self, rows: Rows, columns: Columns, stats: DatasetStats) -> Rows:
        for number, row in rows:
            if isinstance(row, BadSample) or not str(row.get("status")).startswith("failed_to_"):
                yield number, row
            else:
                pass_over(stats, "row(s) whose download failed", f"key {row.get('key')}")


class Img2DatasetFormat(TableFormat):
    name, noun = "img2dataset", "Parquet file of img2dataset"
    scanner = DownloadScanner

    def recognises(self, storage: Storage, file: File) -> bool:
        stem, suffix = split_suffix(file.path)
        return (
            suffix == "parquet"
            and stem[-1:].isdecimal()
            and bool(storage.find(f"{stem}_stats.json"))
        )

    def pick(self, listing: Listing) -> list[str]:
        """Beside folders, these files hold only metadata."""
        stems = [x.removesuffix(".parquet") for x in listing.files if x.endswith(".parquet")]
        files = set(listing.files) if stems else ()
        is_ours = all(x.isdecimal() and x not in listing.folders for x in stems)
        return [f"{x}.parquet" for x in stems if is_ours and f"{x}_stats.json" in files]
