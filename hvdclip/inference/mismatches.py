"""`hvdclip check --model`: the samples whose caption or label a model believes least."""

from __future__ import annotations

import heapq
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hvdclip.config.check import CheckConfig
from hvdclip.config.evaluation import TaskConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.index.spot_checks import spread
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation.features.encoder import Encoder
from hvdclip.evaluation.features.subset import Subset
from hvdclip.evaluation.features.table import Features
from hvdclip.evaluation.tasks.prompts import choose_prompts
from hvdclip.evaluation.tasks.zeroshot import class_vectors

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 4096

# The row in its chunk, the score, and what was judged.
Judge = Callable[[Features], Iterator[tuple[int, float, dict[str, str]]]]


def least_believed(config: CheckConfig, encoder: Encoder, dataset: Dataset) -> list[dict[str, Any]]:
    """Lowest score first. Memory does not grow with the data."""
    work, ids = SharedWork(), range(len(dataset))
    if dataset.info.has_texts:
        judge = _judge_captions(work, encoder)
    elif dataset.info.classes:
        judge = _judge_labels(work, encoder, config, dataset)
    else:
        raise UserError(f"{config.data} has no captions or labels to judge. Leave out --model.")
    chosen = Subset(dataset, list(spread(len(ids), config.limit))) if config.limit else None

    def scored() -> Iterator[dict[str, Any]]:
        for chunk in encoder.stream(work, chosen or dataset, "projected"):
            for row, score, what in judge(chunk) if chunk.ids else ():
                id_ = (chosen.ids if chosen else ids)[chunk.ids[row]]
                yield {"score": score, "id": id_, "file": chunk.samples[row].key, **what}
            work.forget()

    lowest = heapq.nsmallest(config.top, scored(), key=lambda x: x["score"])
    return [x | {"place": ", ".join(dataset.locate(x["id"]))} for x in lowest]


def _judge_captions(work: SharedWork, encoder: Encoder) -> Judge:
    """By the cosine of a sample and each of its captions."""

    def judge(chunk: Features) -> Iterator[tuple[int, float, dict[str, str]]]:
        pairs = [(row, text) for row, x in enumerate(chunk.samples) for text in x.texts]
        texts = encoder.embed_texts(work, [text for _, text in pairs])
        cosines = (chunk.vectors[[row for row, _ in pairs]] * texts).sum(1).tolist()
        for (row, text), cosine in zip(pairs, cosines, strict=True):
            yield row, cosine, {"caption": text}

    return judge


def _judge_labels(
    work: SharedWork, encoder: Encoder, config: CheckConfig, dataset: Dataset
) -> Judge:
    """By a label's zero-shot cosine, less that of the best class that the sample does not have."""
    task = TaskConfig(
        reading=config.read,
        data=config.data,
        classnames=config.classnames,
        templates=config.templates,
    )
    prompts = choose_prompts(task, dataset.info)
    for note in prompts.notes:
        log.warning("%s", note)
    classes = prompts.classes
    centres = class_vectors(encoder.embed_texts(work, prompts.texts()), len(classes))

    def judge(chunk: Features) -> Iterator[tuple[int, float, dict[str, str]]]:
        rows = (x for piece in chunk.vectors.split(_ROWS_AT_ONCE) for x in piece @ centres.T)
        for row, (sample, cosines) in enumerate(zip(chunk.samples, rows, strict=True)):
            own = [prompts.numbers[x] for x in sample.labels]
            best, rival = cosines.index_fill(0, torch.tensor(own, dtype=torch.int64), -1).max(0)
            for label in own:
                names = {"label": classes[label], "rival": classes[rival]}
                yield row, (cosines[label] - best).item(), names

    return judge
