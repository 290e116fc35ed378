"""BEIR's layout, which MTEB shares: `corpus.jsonl`, `queries.jsonl` and `qrels/<split>.tsv`."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from hvdclip.data.dataset import Dataset, DatasetInfo
from hvdclip.data.formats.archives import open_unpacked
from hvdclip.data.formats.base import Format, Listing, Request
from hvdclip.data.formats.beir_qrels import read_qrels
from hvdclip.data.formats.beir_texts import TextsWithIds
from hvdclip.data.formats.splits import split_in
from hvdclip.data.index.cache import IndexWriter, digest_of
from hvdclip.data.index.catalog import Catalog
from hvdclip.data.index.stats import DatasetStats
from hvdclip.data.io.retries import NoSuchData
from hvdclip.data.io.storage import File, Storage
from hvdclip.data.sample import BadSample, Sample
from hvdclip.data.search import Judgement, SearchDataset
from hvdclip.errors import UserError
from hvdclip.textfiles import open_text

# BEIR gives generated queries a prefix: gen-qrels/train.tsv goes with gen-queries.jsonl.
_QRELS = re.compile(
    r"(?:^|/)(?P<prefix>\w+-)?qrels(?P<rest>/[^/]+|[-_.][^/]+)?\.(?:tsv|csv|txt|jsonl)(?:\.gz)?$"
)
_TEXT_SUFFIXES = (".jsonl", ".jsonl.gz")


class BeirFormat(Format):
    name, noun = "beir", "qrels file"
    also_under = ("csv",)
    flags = frozenset(["encoding"])

    def recognises(self, storage: Storage, file: File) -> bool:
        if not (match := _QRELS.search(file.path)):
            return False
        folder, prefix = posixpath.dirname(file.path), match["prefix"] or ""
        beside = (
            f"{folder}/{x}{y}" for x in (f"{prefix}queries", "corpus") for y in _TEXT_SUFFIXES
        )
        return (match["rest"] or "").startswith("/") or any(map(storage.find, beside))

    def pick(self, listing: Listing) -> list[str]:
        if not any(
            f"{x}{y}" in listing.files for x in ("corpus", "queries") for y in _TEXT_SUFFIXES
        ):
            return []
        below = listing.files_in("qrels") if "qrels" in listing.folders else []
        names = [
            x for x in [f"qrels/{name}" for name in below] or listing.files if _QRELS.search(x)
        ]
        # MTEB publishes each split both as TSV and as JSONL.
        by_stem = {re.sub(r"\.\w+(\.gz)?$", "", x): x for x in sorted(names)}
        return [x for x in by_stem.values() if split_in(x)] or list(by_stem.values())

    def belong_together(self, names: Sequence[str]) -> bool:
        return len(names) == 1

    def open(self, request: Request) -> Dataset:
        if len(request.files) > 1:
            raise UserError(
                f"{request.files[0].path} is one of {len(request.files)} qrels files. Give one, or "
                "join them with :: for training."
            )
        return BeirDataset(request)


def _texts_beside(storage: Storage, qrels: File, name: str) -> File:
    folder = posixpath.dirname(qrels.path)
    found = _QRELS.search(qrels.path)
    prefixes = dict.fromkeys([(found and found["prefix"]) or "", ""])
    is_below = not found or (found["rest"] or "").startswith("/")
    folders = [posixpath.dirname(folder)] * is_below + [folder]
    paths = [f"{x}/{y}{name}{z}" for x in folders for y in prefixes for z in _TEXT_SUFFIXES]
    if file := next(filter(None, map(storage.find, paths)), None):
        return file
    raise NoSuchData(
        f"{qrels.path} holds only ids, and there is no {paths[0]} with their texts. Put "
        "corpus.jsonl and queries.jsonl beside the qrels folder."
    )


@dataclass(frozen=True)
class _QrelsScanner:
    """A record is [query id, *Judgement]. The relevant ones come first."""

    storage: Storage = field(repr=False)
    queries: TextsWithIds = field(repr=False)
    corpus: TextsWithIds = field(repr=False)
    encoding: str | None
    fingerprints: tuple[str, str]
    """Of `queries` and `corpus`, since the records hold indices into them."""

    def __call__(self, file: File, writer: IndexWriter) -> DatasetStats:
        stats, find_query, find_document = (
            DatasetStats(),
            self.queries.finder(),
            self.corpus.finder(),
        )
        with (
            open_unpacked(self.storage, file) as stream,
            open_text(stream, file.path, self.encoding) as text,
        ):
            for relevant in (True, False):
                for line, query_id, document_id, grade in read_qrels(text, file.path):
                    if (grade > 0) != relevant:
                        continue
                    query, document = find_query(query_id), find_document(document_id)
                    writer.add([query_id, line, query, document, document_id, grade])
                    stats.counts["pairs"] += relevant
                    for kind, key, index in [
                        ("query", query_id, query),
                        ("document", document_id, document),
                    ]:
                        if index is None:
                            stats.counts[f"unknown {kind}"] += 1
                            stats.details.setdefault(kind, f"{key!r}, in line {line}")
        if not stats.counts["pairs"]:
            raise UserError(f"{file.path} judges no document relevant. Give one a score above 0.")
        return stats


class BeirDataset(SearchDataset):
    queries: TextsWithIds
    corpus: TextsWithIds

    def __init__(self, request: Request) -> None:
        storage, qrels, encoding = request.storage, request.files[0], request.config.encoding
        queries, corpus = (_texts_beside(storage, qrels, x) for x in ("queries", "corpus"))
        self.queries = TextsWithIds(storage, queries, encoding, titled=False)
        self.corpus = TextsWithIds(storage, corpus, encoding, titled=True)
        fingerprints = self.queries.info.fingerprint, self.corpus.info.fingerprint
        scanner = _QrelsScanner(storage, self.queries, self.corpus, encoding, fingerprints)
        self._catalog = Catalog([qrels], scanner)
        stats = self._catalog.stats
        warnings = [
            f"{count:,} line(s) of {qrels.path} name a {kind} that {texts.path} lacks, first "
            f"{stats.details[kind]}. Check that the files belong together and are complete."
            for kind, texts in [("query", queries), ("document", corpus)]
            if (count := stats.counts[f"unknown {kind}"])
        ]
        self.info = DatasetInfo(
            layout=f"BEIR ({posixpath.basename(qrels.path)}, {len(self.corpus):,} documents)",
            modality="text",
            fingerprint=digest_of(self._catalog.fingerprint, *fingerprints),
            has_texts=True,
            columns={"anchor": ("text",), "positive": ("title", "text")},
            remarks=(("anchors", queries.path), ("positives", corpus.path)),
            split=split_in(posixpath.basename(qrels.path)),
            listed_files=3,
            warnings=(*self.queries.info.warnings, *self.corpus.info.warnings, *warnings),
        )

    def __len__(self) -> int:
        return self._catalog.stats.counts["pairs"]

    def locate(self, index: int) -> tuple[str, str]:
        file, record, _ = self._catalog.read(index)
        return file.path, f"line {record[1]}"

    def read(self, index: int) -> Sample:
        query_id, _, query, document, document_id, _ = self._catalog.read(index)[1]
        anchor = _text_of(self.queries, query, query_id)
        return Sample(query_id, anchor, (_text_of(self.corpus, document, document_id),))

    def judgements(self) -> Iterator[Judgement]:
        return (Judgement(*self._catalog.read(x)[1][1:]) for x in range(len(self._catalog)))

    def find_documents(self, keys: Iterable[str]) -> list[int | None]:
        return list(map(self.corpus.finder(), keys))


def _text_of(texts: TextsWithIds, index: int | None, key: str) -> str:
    if index is None:
        raise BadSample(f"{texts.path} has no id {key!r}. Add it, or remove the line.")
    if not (text := texts.read(index).content):
        raise BadSample(f"{key!r} has no text in {texts.path}. Write one, or remove the line.")
    return str(text)
