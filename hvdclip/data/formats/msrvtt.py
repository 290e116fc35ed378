"""MSR-VTT's annotations: `videos`, and `sentences` that name them by `video_id`."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from hvdclip.data.dataset import Dataset
from hvdclip.data.formats.annotations import FLAGS, index_captions, json_start, read_json
from hvdclip.data.formats.base import Format, Request
from hvdclip.data.formats.tables.dataset import TableDataset
from hvdclip.data.formats.tables.indexing import pass_over
from hvdclip.data.index.cache import IndexWriter
from hvdclip.data.index.stats import DatasetStats
from hvdclip.data.io.storage import File, Storage
from hvdclip.errors import UserError


class MsrVttFormat(Format):
    name, noun = "msrvtt", "annotation file"
    also_under = ("csv", "coco")
    flags = FLAGS

    def recognises(self, storage: Storage, file: File) -> bool:
        start = json_start(storage, file)
        has_section = '"videos"' in start or '"sentences"' in start
        return start[:1] == "{" and has_section and '"video_id"' in start and "}\n{" not in start

    def open(self, request: Request) -> Dataset:
        return TableDataset(request, MsrVttScanner(request.storage, request.config.encoding))


@dataclass(frozen=True)
class MsrVttScanner:
    storage: Storage = field(repr=False)
    encoding: str | None
    split: str | None = None

    def __call__(self, file: File, writer: IndexWriter) -> DatasetStats:
        columns = {"file": ["video_id"], "caption": ["caption"], "split": ["split"]}
        stats = DatasetStats(
            details={"format": "MSR-VTT annotations", "unit": "video", "columns": columns}
        )
        stats.details["folders"] = ["videos", "frames"]
        sections, captions = read_json(self.storage, file, self.encoding, stats), defaultdict(list)
        try:
            for sentence in sections["sentences"]:
                captions[str(sentence["video_id"])].append(sentence["caption"])
            splits = {str(x["video_id"]): x.get("split") for x in sections["videos"]}
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{file.path} is not like MSR-VTT's annotations: {error} is missing or malformed. "
                "List videos, and sentences with a video_id and a caption."
            ) from None
        for name in (x for x in captions if x not in splits):
            pass_over(stats, "video(s) that have sentences but are not among `videos`", name)
        rows = ({"filepath": x, "captions": captions[x], "split": splits[x]} for x in splits)
        return index_captions(enumerate(rows, 1), file, writer, stats, self.split)
