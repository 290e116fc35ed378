"""Karpathy's splits of COCO, Flickr8k and Flickr30k: `images`, each with its `sentences`."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass, field
from typing import Any

from hvdclip.data.dataset import Dataset
from hvdclip.data.formats.annotations import FLAGS, index_captions, json_start, read_json
from hvdclip.data.formats.base import Format, Request
from hvdclip.data.formats.tables.dataset import TableDataset
from hvdclip.data.formats.tables.jsonl import Row
from hvdclip.data.index.cache import IndexWriter
from hvdclip.data.index.stats import DatasetStats
from hvdclip.data.io.storage import File, Storage
from hvdclip.errors import UserError


class KarpathyFormat(Format):
    name, noun = "karpathy", "annotation file"
    also_under = ("csv", "coco")
    flags = FLAGS

    def recognises(self, storage: Storage, file: File) -> bool:
        start = json_start(storage, file)
        return start[:1] == "{" and all(
            f'"{x}"' in start for x in ("images", "sentences", "filename")
        )

    def open(self, request: Request) -> Dataset:
        return TableDataset(request, KarpathyScanner(request.storage, request.config.encoding))


@dataclass(frozen=True)
class KarpathyScanner:
    storage: Storage = field(repr=False)
    encoding: str | None
    split: str | None = None

    def __call__(self, file: File, writer: IndexWriter) -> DatasetStats:
        columns = {"file": ["filename"], "caption": ["sentences"], "split": ["split"]}
        stats = DatasetStats(
            details={"format": "Karpathy's splits", "unit": "image", "columns": columns}
        )
        sections = read_json(self.storage, file, self.encoding, stats)
        try:
            rows = [_row(number, image) for number, image in enumerate(sections["images"])]
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{file.path} is not like Karpathy's splits: {error} is missing or malformed. "
                "Give each of its images a filename and sentences."
            ) from None
        return index_captions(rows, file, writer, stats, self.split)


def _row(number: int, image: dict[str, Any]) -> tuple[int, Row]:
    captions = [
        x if isinstance(x, str) else x.get("raw") or " ".join(x["tokens"])
        for x in image["sentences"]
    ]
    path = posixpath.join(image.get("filepath") or "", image["filename"])
    row = {"filepath": path, "captions": captions, "split": image.get("split")}
    return image.get("cocoid", image.get("imgid", number)), row
