"""The candidates beside the data's positives: those of `--corpus`, and of a BEIR folder."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from hvdclip.config.columns import parse_columns
from hvdclip.config.mining import MineCommand
from hvdclip.data.dataset import Dataset
from hvdclip.data.formats.tables import names
from hvdclip.data.mixture import Mixture
from hvdclip.data.opening import open_dataset
from hvdclip.data.sample import BadRecord, BadSample
from hvdclip.data.search import SearchDataset
from hvdclip.errors import UserError
from hvdclip.evaluation.features.encoder import describe_bad

log = logging.getLogger(__name__)

_DOCUMENT_NAMES = {*names.BODIES, *(name for tier in names.POSITIVES for name in tier)}
_NAME_THE_COLUMN = "Name its column of documents with --corpus-columns anchor=NAME."


def read_corpus(config: MineCommand, data: Dataset) -> list[str]:
    sources: list[tuple[Dataset, str]]
    sources = [(x, config.data) for x in _parts(data) if isinstance(x, SearchDataset)]
    if config.corpus:
        is_the_data = config.corpus == config.data and not config.corpus_columns
        parts = _parts(data) if is_the_data else _open(config.corpus, config, data)
        sources += [(x, config.corpus) for x in parts]
    return [x for source in sources for x in _documents(*source, config.reading.max_bad_fraction)]


def _parts(dataset: Dataset) -> Sequence[Dataset]:
    return dataset.parts if isinstance(dataset, Mixture) else [dataset]


def _open(spec: str, config: MineCommand, data: Dataset) -> Sequence[Dataset]:
    columns, roles = config.corpus_columns, parse_columns(config.corpus_columns)
    if "anchor" in roles and "positive" not in roles:  # Or another column would be taken for it.
        columns += ("positive=", "negative=")
    reading = replace(config.reading, columns=columns)
    try:
        parts = _parts(open_dataset(spec, reading, split=config.split, modality="text"))
    except UserError as error:
        message = str(error).replace("--columns", "--corpus-columns")
        if "has no positive" in message and not columns:
            message += f" Or does it hold no pairs? {_NAME_THE_COLUMN}"
        raise UserError(message) from None
    for part in parts if "positive" not in roles else ():
        _refuse_doubtful_pairs(part, spec, data)
    return parts


def _refuse_doubtful_pairs(corpus: Dataset, spec: str, data: Dataset) -> None:
    """Any two columns of texts are read as pairs, which would make `text,title` give titles."""
    anchor, positive = (corpus.info.columns.get(role) for role in ("anchor", "positive"))
    if not (anchor and positive) or isinstance(corpus, SearchDataset):
        return
    holding = [x for x in (anchor, positive) if names.plain(x[0]) in _DOCUMENT_NAMES]
    if holding != [positive] and all(x.info.columns != corpus.info.columns for x in _parts(data)):
        raise UserError(
            f"{spec} may have its documents in {anchor[0]!r} or in {positive[0]!r}. "
            f"{_NAME_THE_COLUMN}"
        )


def _documents(dataset: Dataset, spec: str, max_bad_fraction: float) -> list[str]:
    """Of a list of texts, all. Of pairs, the positives and negatives. Of BEIR's, the corpus."""
    dataset = dataset.corpus if isinstance(dataset, SearchDataset) else dataset
    texts, bad = list[str](), []
    for index in range(len(dataset)):
        try:
            sample = dataset.read(index)
        except BadSample as defect:
            bad.append(BadRecord(index, *dataset.locate(index), str(defect)))
        else:
            has_pairs = dataset.info.has_texts
            texts += (*sample.texts, *sample.negatives) if has_pairs else [str(sample.content)]
    if bad:
        count = f"{len(bad):,} of the {len(dataset):,} rows of {spec} are bad"
        first = f"The first is {describe_bad(bad[0])}"
        if len(bad) > max_bad_fraction * len(dataset):
            raise UserError(f"{count}, over --max-bad-fraction {max_bad_fraction:g}. {first}")
        log.warning("%s, and are left out. %s", count, first)
    return list(filter(None, texts))
