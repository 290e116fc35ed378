"""`hvdclip predict`: labels a dataset with a head, in an elastic job."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from hvdclip import spreadsheets
from hvdclip.config.inference import PredictCommand
from hvdclip.config.parsing import flat_values
from hvdclip.data.dataset import Dataset
from hvdclip.data.index.cache import digest_of
from hvdclip.data.mixture import Mixture
from hvdclip.data.modalities.registry import find_modality
from hvdclip.data.sample import BadRecord
from hvdclip.elastic.job import run_shared
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation import results
from hvdclip.evaluation.features.embed_folder import holds_only_an_embedding
from hvdclip.evaluation.features.encoder import describe_bad
from hvdclip.evaluation.features.saved import SavedSource, holds_features
from hvdclip.evaluation.features.table import Features
from hvdclip.inference.rebuilding import reading_as_then
from hvdclip.inference.saved_head import SavedHead
from hvdclip.models.compute import Compute
from hvdclip.training.file_counts import file_counts_of_the_job

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 4096

Chunks = Callable[[SharedWork], Iterable[Features]]


def predict(config: PredictCommand) -> None:
    """Every worker of the job calls it. After a reset, rank 0 writes again from the cache."""
    path = Path(config.output)
    results.check_writable(path, inputs=(flat_values(config) | {"output": None}).values())
    head = SavedHead.read(Path(config.head))
    is_saved = holds_only_an_embedding(config.data) or (
        holds_features(config.data) and not Path(config.data).is_dir()
    )
    dataset, chunks = (_open_saved if is_saved else _open_data)(config, head)

    def job(work: SharedWork) -> None:
        results.make_folder(work, path.resolve().parent)
        pieces, bad = [spreadsheets.as_csv([["file", "label", "score"]])], list[BadRecord]()

        def add(chunk: Features) -> None:
            pieces.append(spreadsheets.as_csv(_rows(head, dataset, chunk)))
            bad.extend(chunk.bad)

        def finish() -> None:
            results.publish(path, b"".join(pieces))
            if bad:
                first = describe_bad(bad[0])
                log.warning(f"{len(bad):,} bad sample(s) have no label. The first is {first}")
            print(f"Wrote the labels of {len(dataset) - len(bad):,} samples to {path}", flush=True)

        for chunk in chunks(work):
            work.group.run_on_rank0(functools.partial(add, chunk), "predict.add")
        work.group.run_on_rank0(finish, "predict.finish")

    run_shared(job)


def _open_data(config: PredictCommand, head: SavedHead) -> tuple[Dataset, Chunks]:
    with file_counts_of_the_job() as file_counts:
        workers, made = config.reading.workers, head.metadata.provenance
        encoder = head.build_encoder(config.recorded, config.encoder, workers, file_counts)
        assert made is not None
        reading = reading_as_then(made, config.reading)
        if made.modality != encoder.model.a.modality:
            reading = replace(reading, modality=reading.modality or made.modality)
        encoder, dataset = encoder.open(config.data, reading, config.split)
    if made.modality not in (None, dataset.info.modality):
        fitted, found = (
            find_modality(str(x)).plural for x in (made.modality, dataset.info.modality)
        )
        raise UserError(
            f"{config.head} labels {fitted}, and {config.data} holds {found}. Check --data."
        )
    for part in [dataset, *(dataset.parts if isinstance(dataset, Mixture) else ())]:
        # A sample without a caption or a label is no bad one here.
        if part.info.has_texts or part.info.classes:
            fingerprint = digest_of(part.info.fingerprint, "unlabelled")
            part.info = replace(part.info, has_texts=False, classes=(), fingerprint=fingerprint)
    return dataset, lambda work: encoder.stream(work, dataset, made.features)


def _open_saved(config: PredictCommand, head: SavedHead) -> tuple[Dataset, Chunks]:
    source = SavedSource(Compute.claim(config.encoder.compute))
    source, saved = source.open(config.data, config.split)
    ours, theirs = head.metadata.provenance, saved.provenance
    if ours and theirs and head.metadata.tower_file:
        raise UserError(f"{config.head} has a fine-tuned tower. Give the data itself as --data.")
    if ours and theirs and ours.differs_from(theirs):
        raise UserError(
            f"{config.head} takes {ours.features} features of {ours.model}, and {config.data} "
            f"holds others ({theirs.features}, of {theirs.model}). Give the data itself."
        )
    return saved, lambda work: [source.extract(work, saved, "")]


def _rows(head: SavedHead, dataset: Dataset, chunk: Features) -> Iterator[list[object]]:
    """In the data's order. A sample with several labels has several rows, and one with none has
    one with empty cells."""
    pieces = chunk.vectors.split(_ROWS_AT_ONCE) if chunk.ids else ()
    labels = (row for piece in pieces for row in head.choose(piece))
    found = {
        x: (sample.key, row)
        for x, sample, row in zip(chunk.ids, chunk.samples, labels, strict=True)
    }
    found |= {record.id: (dataset.key_of(record.id), []) for record in chunk.bad}
    for key, row in (found[x] for x in sorted(found)):
        yield from ([key, name, round(score, 6)] for name, score in row)
        if not row:
            yield [key, None, None]
