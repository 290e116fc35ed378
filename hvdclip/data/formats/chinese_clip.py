"""Chinese-CLIP's pair of files: `NAME_imgs.tsv` with images in base64, and `NAME_texts.jsonl`."""

from __future__ import annotations

import base64
import binascii
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from hvdclip.data.dataset import Dataset
from hvdclip.data.formats.annotations import index_captions
from hvdclip.data.formats.base import Format, Listing, Request
from hvdclip.data.formats.cells import as_list
from hvdclip.data.formats.tables.dataset import TableDataset
from hvdclip.data.formats.tables.files import FileOptions, open_table
from hvdclip.data.formats.tables.indexing import pass_over
from hvdclip.data.formats.tables.jsonl import Rows, numbered_lines
from hvdclip.data.index.cache import IndexWriter
from hvdclip.data.index.stats import DatasetStats
from hvdclip.data.io.storage import File, Storage
from hvdclip.data.sample import BadSample
from hvdclip.errors import UserError
from hvdclip.textfiles import open_text

_EITHER = re.compile(r"(.*)_(imgs\.tsv|texts\.jsonl)")


def _both(storage: Storage, file: File) -> tuple[File, File] | None:
    if match := _EITHER.fullmatch(file.path):
        images, texts = (storage.find(f"{match[1]}_{x}") for x in ("imgs.tsv", "texts.jsonl"))
        return (images, texts) if images and texts else None
    return None


class ChineseClipFormat(Format):
    name, noun = "chinese-clip", "pair of Chinese-CLIP files"
    also_under = ("csv",)
    flags = frozenset(["encoding"])

    def recognises(self, storage: Storage, file: File) -> bool:
        return _both(storage, file) is not None

    def pick(self, listing: Listing) -> list[str]:
        images = (x for x in listing.files if x.endswith("_imgs.tsv"))
        return [x for x in images if f"{x.removesuffix('imgs.tsv')}texts.jsonl" in listing.files]

    def open(self, request: Request) -> Dataset:
        pairs = [_both(request.storage, file) for file in request.files]
        if None in pairs:
            raise UserError(
                f"{request.files[pairs.index(None)].path} is not one of a NAME_imgs.tsv and a "
                "NAME_texts.jsonl in one folder. Put the other beside it."
            )
        texts = {x[0].path: x[1] for x in pairs if x}
        images = list(dict.fromkeys(x[0] for x in pairs if x))
        scanner = ChineseClipScanner(request.storage, texts, request.config.encoding)
        return TableDataset(replace(request, files=images), scanner)


@dataclass(frozen=True)
class ChineseClipScanner:
    """A sample is an image, with each text that names it."""

    storage: Storage = field(repr=False)
    texts: dict[str, File]
    """By the path of their images."""
    encoding: str | None
    split: str | None = None

    def __call__(self, file: File, writer: IndexWriter) -> DatasetStats:
        columns = {"file": ["image_ids"], "caption": ["text"]}
        stats = DatasetStats(
            details={"format": "Chinese-CLIP files", "unit": "line", "columns": columns}
        )
        captions = self._captions(self.texts[file.path], stats)
        return index_captions(self._rows(file, captions, stats), file, writer, stats)

    def _captions(self, file: File, stats: DatasetStats) -> dict[str, list[Any]]:
        captions = defaultdict(list)
        with open_table(self.storage, file, FileOptions(encoding=self.encoding)) as table:
            stats.warnings += table.warnings
            for number, row in table.rows():
                ids = None if isinstance(row, BadSample) else as_list(row.get("image_ids"))
                if isinstance(row, BadSample) or ids is None or "text" not in row:
                    raise UserError(
                        f"{file.path}, line {number}: it is not an object with a text and a list "
                        "of image_ids. Mend it, or remove the line."
                    )
                if not ids:
                    pass_over(stats, "text(s) that name no image", f"line {number}")
                for image in ids:
                    captions[str(image)].append(row["text"])
        return captions

    def _rows(self, file: File, captions: dict[str, list[Any]], stats: DatasetStats) -> Rows:
        with self.storage.open(file) as stream, open_text(stream, file.path, "utf-8") as text:
            for number, line in numbered_lines(text, file.path):
                name, _, encoded = line.strip().partition("\t")
                if name in captions:
                    yield number, _row(name, encoded, captions.pop(name))
                elif name:
                    pass_over(stats, "image(s) that no text names, or that come twice", name[:40])
        for name in captions:
            pass_over(stats, "image id(s) that have texts but no image", name)


def _row(name: str, encoded: str, captions: list[Any]) -> dict[str, Any] | BadSample:
    try:
        content = base64.urlsafe_b64decode(encoded + "==")  # It takes the usual alphabet too.
    except (binascii.Error, ValueError):
        return BadSample("its image is not in base64. Write it again, or remove the line.")
    return {"filepath": {"path": name, "bytes": content}, "captions": captions}
