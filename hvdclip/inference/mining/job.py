"""Encodes, searches and writes, in an elastic job."""

from __future__ import annotations

import functools
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdclip.config.mining import MineCommand
from hvdclip.data.dataset import Dataset
from hvdclip.data.index.cache import digest_of
from hvdclip.elastic.job import run_shared
from hvdclip.elastic.sharing import SharedWork
from hvdclip.evaluation import results
from hvdclip.evaluation.features.encoder import Encoder, describe_bad
from hvdclip.evaluation.features.source import require_agreement
from hvdclip.evaluation.features.table import Features
from hvdclip.evaluation.metrics.ranking import PANEL_CELLS
from hvdclip.evaluation.tasks.nearest import nearest_documents
from hvdclip.inference.mining.corpus import read_corpus
from hvdclip.inference.mining.selection import Selection
from hvdclip.inference.mining.texts import Anchor, Pairs, require_pairs
from hvdclip.models.chosen_weights import has_no_weights
from hvdclip.training.file_counts import file_counts_of_the_job

log = logging.getLogger(__name__)

_NO_NEGATIVE = -1


def mine(config: MineCommand) -> dict[str, Any]:
    """Every worker of the job calls it, and each gets the counts of what was written."""
    path = Path(config.output)
    results.check_writable(path, inputs=[config.data, config.corpus])
    with file_counts_of_the_job() as file_counts:
        settings = config.model, config.encoder, config.reading.workers, file_counts
        encoder = Encoder.build(*settings, choice=config.weights)
        encoder.model.require_text_tower()
        encoder, dataset = encoder.open(config.data, config.reading, config.split)
    require_pairs(dataset, config.data)
    corpus = read_corpus(config, dataset)
    inputs = digest_of(repr(config.selection), corpus)

    def job(work: SharedWork) -> dict[str, Any]:
        require_agreement(work, inputs, "mine.inputs")
        results.make_folder(work, path.resolve().parent)
        features = encoder.extract(work, dataset)
        pairs = Pairs.of(features.samples, corpus)
        negatives = _find_negatives(work, config, encoder, features.vectors, pairs)
        counts = _counts(pairs, negatives) | {"bad_samples": len(features.bad)}

        def finish() -> None:
            results.publish(path, lambda: _lines(pairs, negatives))
            for warning in _warnings(config, dataset, features, counts):
                log.warning("%s", warning)
            text = "Wrote {pairs:,} pairs with {negatives:,} negatives from {documents:,} documents"
            print(f"{text.format(**counts)} to {path}", flush=True)

        work.group.run_on_rank0(finish, "mine.finish")
        return counts

    return run_shared(job)


def _find_negatives(
    work: SharedWork, config: MineCommand, encoder: Encoder, vectors: Tensor, pairs: Pairs
) -> Tensor:
    """[anchors, negatives] places among the documents. Every worker must call it."""
    selection = Selection(config.selection, max(len(x.positives) for x in pairs.anchors))
    depth = min(selection.depth, len(pairs.documents))

    def search(name: str, anchors: Sequence[Anchor]) -> Tensor:
        own = torch.tensor([(row, x) for row, y in enumerate(anchors) for x in y.positives])
        queries = vectors[[x.row for x in anchors]]
        found = nearest_documents(work, name, encoder, queries, pairs.documents, depth, pairs=own)
        starts = np.cumsum([0, *(len(x.positives) for x in anchors[:-1])])
        positives = np.minimum.reduceat(found.pair_scores.numpy(), starts)
        chosen = np.full((len(anchors), config.selection.negatives), _NO_NEGATIVE)
        rows = zip(anchors, positives, found.scores.numpy(), found.indices.numpy(), strict=True)
        for places, row in zip(chosen, rows, strict=True):
            negatives = selection.choose(*row)
            places[: len(negatives)] = negatives
        return torch.from_numpy(chosen)

    # A wide range, or one anchor with many positives, makes every anchor's list long.
    size = max(1, PANEL_CELLS // depth)
    blocks = {f"mine.{x}": pairs.anchors[x : x + size] for x in range(0, len(pairs.anchors), size)}
    with encoder.held.holding() if len(blocks) > 1 else nullcontext():
        stages = {k: functools.partial(search, f"{k}.search", x) for k, x in blocks.items()}
        return torch.cat([work.once(name, stage) for name, stage in stages.items()])


def _lines(pairs: Pairs, negatives: Tensor) -> Iterator[bytes]:
    for anchor, places in zip(pairs.anchors, negatives.numpy(), strict=True):
        texts = [pairs.documents[x] for x in places if x != _NO_NEGATIVE]
        for place in anchor.positives:
            row = {"anchor": anchor.text, "positive": pairs.documents[place], "negatives": texts}
            yield json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _counts(pairs: Pairs, negatives: Tensor) -> dict[str, int]:
    rows = torch.tensor([len(x.positives) for x in pairs.anchors])
    found = (negatives != _NO_NEGATIVE).sum(1)
    return {
        "anchors": len(pairs.anchors),
        "documents": len(pairs.documents),
        "pairs": int(rows.sum()),
        "negatives": int(rows @ found),
        "pairs_with_fewer": int(rows[found < negatives.shape[1]].sum()),
    }


def _warnings(
    config: MineCommand, dataset: Dataset, features: Features, counts: dict[str, int]
) -> Iterator[str]:
    if has_no_weights(config.model.model, config.model.pretrained):
        yield f"{config.model.model} has random weights without --pretrained."
    if features.bad:
        first = describe_bad(features.bad[0])
        yield f"left out {len(features.bad):,} bad sample(s). The first is {first}"
    if unmatched := sum(sample.score == 0 for sample in features.samples):
        yield f"left out {unmatched:,} pair(s) with a score of 0."
    if dataset.info.has_negatives and config.corpus != config.data:
        yield "the data's own negatives are replaced. To make them candidates, give it as --corpus."
    if fewer := counts["pairs_with_fewer"]:
        yield (
            f"{fewer:,} of {counts['pairs']:,} pairs have fewer than {config.selection.negatives} "
            "negatives. For more, raise --range-max, loosen the margins, or add a --corpus."
        )
