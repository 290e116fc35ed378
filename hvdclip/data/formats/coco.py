"""COCO's caption annotations and VQA v2's questions, as rows."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from hvdclip.data.dataset import Dataset
from hvdclip.data.formats.annotations import FLAGS, json_start, read_json
from hvdclip.data.formats.base import Format, Listing, Request
from hvdclip.data.formats.tables.columns import MediaColumns
from hvdclip.data.formats.tables.dataset import TableDataset
from hvdclip.data.formats.tables.indexing import index_rows
from hvdclip.data.formats.tables.jsonl import Row
from hvdclip.data.index.cache import IndexWriter
from hvdclip.data.index.stats import DatasetStats
from hvdclip.data.io.storage import File, Storage
from hvdclip.errors import UserError

_ANNOTATIONS = re.compile(r"(captions.*|.*questions)\.json$")


class CocoFormat(Format):
    name, noun = "coco", "annotation file"
    also_under = ("csv",)
    flags = FLAGS

    def recognises(self, storage: Storage, file: File) -> bool:
        """A `.json` that is one object of sections, and not a list or a line for each row."""
        start = json_start(storage, file)
        return start.startswith("{") and not re.search(r"\}[ \t]*\n\{", start)

    def pick(self, listing: Listing) -> list[str]:
        below = listing.files_in("annotations") if "annotations" in listing.folders else []
        names = [*listing.files, *(f"annotations/{x}" for x in below)]
        return [x for x in names if _ANNOTATIONS.match(x.rpartition("/")[2])]

    def belong_together(self, names: Sequence[str]) -> bool:
        return len(names) == 1

    def open(self, request: Request) -> Dataset:
        storage, files = request.storage, request.files
        partner = _vqa_partner(storage, files[0]) if len(files) == 1 else None
        return TableDataset(request, AnnotationScanner(storage, partner, request.config.encoding))


def _vqa_partner(storage: Storage, file: File) -> File | None:
    """The file of answers for one of questions, and the other way round."""
    folder, name = posixpath.split(file.path)
    if "questions" in name:
        names = [name.replace("OpenEnded_", "").replace("questions", "annotations")]
    elif "annotations" in name:
        renamed = name.replace("annotations", "questions")
        names = [renamed.replace("mscoco", "OpenEnded_mscoco"), renamed]
    else:
        return None
    return next(filter(None, (storage.find(f"{folder}/{name}") for name in names)), None)


@dataclass(frozen=True)
class AnnotationScanner:
    storage: Storage = field(repr=False)
    partner: File | None
    encoding: str | None

    def __call__(self, file: File, writer: IndexWriter) -> DatasetStats:
        stats = DatasetStats()
        sections = read_json(self.storage, file, self.encoding, stats)
        if self.partner:
            sections = read_json(self.storage, self.partner, self.encoding, stats) | sections
        subset = re.search(
            r"(train|val|test)(-dev)?(\d{4})",
            sections.get("data_subtype") or file.path.rpartition("/")[2],
        )
        folder = subset[1] + subset[3] if subset else "images"
        stats.details["folders"] = [
            above + x for above in ("", "../") for x in (folder, f"images/{folder}", "images")
        ]
        try:
            if "questions" in sections:
                stats.details |= {"format": "VQA annotations", "unit": "question"}
                rows = list(_questions(sections, folder))
                columns = MediaColumns(
                    file="filepath",
                    question="question",
                    question_id="question_id",
                    answers="answers",
                )
            else:
                stats.details |= {"format": "COCO captions", "unit": "image"}
                rows = list(_captions(sections))
                captions = ("title",) if "annotations" in sections else ()
                columns = MediaColumns(file="filepath", captions=captions)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{file.path} is neither COCO captions (images, and annotations with a caption) "
                f"nor VQA questions: {error} is missing or malformed. Give captions_*.json, or "
                "*_questions.json with its *_annotations.json beside it."
            ) from None
        index_rows(rows, file.path, columns, writer, stats)
        return stats


def _captions(sections: dict[str, Any]) -> Iterator[tuple[int, Row]]:
    if "annotations" not in sections and sections["images"]:  # A test set withholds them.
        yield from ((image["id"], {"filepath": image["file_name"]}) for image in sections["images"])
        return
    captions = defaultdict(list)
    for annotation in sections["annotations"]:
        captions[str(annotation["image_id"])].append(annotation["caption"])
    for image in sections["images"]:
        yield image["id"], {"filepath": image["file_name"], "title": captions[str(image["id"])]}


def _questions(sections: dict[str, Any], subset: str) -> Iterator[tuple[int, Row]]:
    answers = {x["question_id"]: x["answers"] for x in sections.get("annotations", ())}
    prefix = f"COCO_{subset}_" if subset.endswith(("2014", "2015")) else ""
    for question in sections["questions"]:
        number = question["question_id"]
        yield (
            number,
            {
                "filepath": f"{prefix}{int(question['image_id']):012d}.jpg",
                "question": question["question"],
                "question_id": number,
                "answers": answers.get(number),
            },
        )
