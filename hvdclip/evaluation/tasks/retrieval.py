"""Each item finds its captions among all captions, and each caption its items.

Rows of one file are one item, and equal captions are one caption, as a query and as a candidate.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdclip.config.evaluation import TaskConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.mixture import Mixture
from hvdclip.data.search import SearchDataset
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation.features.encoder import Encoder
from hvdclip.evaluation.features.items import Items, find_items
from hvdclip.evaluation.features.table import Features
from hvdclip.evaluation.metrics import ranking
from hvdclip.evaluation.metrics.ranking import Ranking
from hvdclip.evaluation.tasks import corpus_search, text_retrieval
from hvdclip.evaluation.tasks.base import SingleDatasetTask, TaskOutput
from hvdclip.evaluation.tasks.prompts import caption_labels


class Retrieval(SingleDatasetTask):
    kind = "zeroshot_retrieval"
    needs = ("captions",)

    def __init__(self, config: TaskConfig, encoder: Encoder) -> None:
        super().__init__(config, encoder)
        first, second = self.dataset.info.modality, "text"
        self._within_texts = first == second
        self._directions = f"{first}_to_{second}", f"{second}_to_{first}"
        # CLIP_benchmark names a direction after what is found.
        self._aliases = {
            f"{found}_retrieval_recall@{name[2:]}": f"{direction}_{name}"
            for found, direction in zip((second, first), self._directions, strict=True)
            for name in ranking.METRICS
            if name.startswith("R@")
        }
        self.metrics = [f"{x}_{name}" for x in self._directions for name in ranking.METRICS]
        self.headline = [name for name in self.metrics if "_R@" in name]
        if self._within_texts:
            self.metrics, self.headline = text_retrieval.METRICS, text_retrieval.HEADLINE
            self._aliases = {}
        self._search = self._corpus_search()
        if self._search:
            self.metrics, self.headline = corpus_search.METRICS, corpus_search.HEADLINE

    def _corpus_search(self) -> corpus_search.CorpusSearch | None:
        dataset = self.dataset
        if isinstance(dataset, SearchDataset):
            return corpus_search.CorpusSearch(dataset, self.config.reading.max_bad_fraction)
        if isinstance(dataset, Mixture) and any(
            isinstance(x, SearchDataset) for x in dataset.parts
        ):
            raise UserError(
                f"{self.config.data} joins a corpus with other data, but each corpus is searched "
                "alone. Give one, or list them in a --suite."
            )
        return None

    def prepare(self, dataset: Dataset) -> Dataset:
        dataset = caption_labels(self.config, dataset)
        if dataset.info.classes and not dataset.info.has_texts:
            raise UserError(
                f"retrieval needs captions, but {self.config.data} has only labels. Use zero-shot "
                "classification, or give --templates to make captions from the class names."
            )
        return dataset

    def run(self, work: SharedWork, output: Path | None = None) -> TaskOutput:
        if self._search:
            return self._placed(self._search.run(work, self.key, self.encoder))
        items = self.items(work)
        scored = self.judge(work, items.in_the_data(self.encoder.extract(work, items.dataset)))
        scored.notes[:0] = items.notes
        scored.metrics |= {alias: scored.metrics[x] for alias, x in self._aliases.items()}
        return scored

    def items(self, work: SharedWork) -> Items:
        return find_items(work, self.encoder, self.dataset)

    def judge(self, work: SharedWork, features: Features) -> TaskOutput:
        """`features` are those of `items`. A search of a corpus does without them."""
        if self._search:
            return self.run(work)
        if self._within_texts:
            return self._placed(text_retrieval.judge(work, self.key, self.encoder, features))
        return self._placed(self._judge_both_ways(work, features))

    def _placed(self, scored: TaskOutput) -> TaskOutput:
        """The report finds the examples by this."""
        scored.details |= {"data": self.config.data, "split": self.config.split}
        return scored

    def _judge_both_ways(self, work: SharedWork, features: Features) -> TaskOutput:
        samples = features.samples
        holders: dict[str, list[int]] = {}
        for row, sample in enumerate(samples):
            for text in dict.fromkeys(sample.texts):
                holders.setdefault(text, []).append(row)
        texts = list(holders)
        pairs = [(row, place) for place, text in enumerate(texts) for row in holders[text]]
        embedded = self.encoder.embed_texts(work, texts)
        device = self.encoder.compute.device
        rankings = rank_pairs(work, self.key, features.vectors, embedded, pairs, device)

        def item(row: int) -> dict[str, Any]:
            return {"id": features.ids[row], "key": samples[row].key}

        def caption(row: int) -> dict[str, Any]:
            text = texts[row]
            return item(holders[text][0]) | {"text": text[: ranking.LONGEST_TEXT_SHOWN]}

        scored = TaskOutput({}, len(samples), features.bad, metadata={"captions": len(texts)})
        scored.details = {"retrievals": {}}
        sides = [(item, caption), (caption, item)]
        for direction, ranked, side in zip(self._directions, rankings, sides, strict=True):
            scored.metrics |= {f"{direction}_{k}": x for k, x in ranked.metrics().items()}
            scored.details["retrievals"][direction] = ranked.examples(*side)
        if shared := sum(len(rows) > 1 for rows in holders.values()):
            scored.notes.append(
                f"{shared:,} of the {len(texts):,} different captions belong to several samples. "
                "Each counts once, and any of its samples is a right answer."
            )
        if copies := ranking.repeated_rows(features.vectors).shape[1]:
            scored.notes.append(
                f"{copies:,} sample(s) have the very features of another, and a tie counts against "
                "the model. If they are copies, name one of the files in all their rows."
            )
        return scored


def rank_both_ways(
    work: SharedWork, name: str, a: Tensor, b: Tensor, counts: Sequence[int], device: torch.device
) -> tuple[Ranking, Ranking]:
    """a finds b, and b finds a. Row i of `a` owns the next `counts[i]` rows of `b`."""
    owners = [row for row, count in enumerate(counts) for _ in range(count)]
    return rank_pairs(work, name, a, b, zip(owners, range(len(b)), strict=True), device)


def rank_pairs(
    work: SharedWork,
    name: str,
    a: Tensor,
    b: Tensor,
    pairs: Iterable[tuple[int, int]],
    device: torch.device,
) -> tuple[Ranking, Ranking]:
    """The same for any `pairs` of a row of `a` and a row of `b`. Each row must be in one."""
    forward: list[list[int]] = [[] for _ in range(len(a))]
    backward: list[list[int]] = [[] for _ in range(len(b))]
    for first, second in dict.fromkeys(pairs):
        forward[first].append(second)
        backward[second].append(first)
    return (
        ranking.rank(work, f"{name}.forward", a, b, forward, device),
        ranking.rank(work, f"{name}.backward", b, a, backward, device),
    )
