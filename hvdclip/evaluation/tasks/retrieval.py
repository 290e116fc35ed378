"""Each sample finds its captions among all captions, and each caption its sample."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdclip.config.evaluation import TaskConfig
from hvdclip.elastic.sharing import SharedWork
from hvdclip.evaluation.features.encoder import Encoder
from hvdclip.evaluation.features.table import Features
from hvdclip.evaluation.metrics import ranking
from hvdclip.evaluation.metrics.ranking import Ranking
from hvdclip.evaluation.tasks import text_retrieval
from hvdclip.evaluation.tasks.base import SingleDatasetTask, TaskOutput

_REPEATS_WORTH_A_NOTE = 0.05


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

    def run(self, work: SharedWork, output: Path | None = None) -> TaskOutput:
        scored = self.judge(work, self.encoder.extract(work, self.dataset))
        scored.metrics |= {alias: scored.metrics[x] for alias, x in self._aliases.items()}
        return scored

    def judge(self, work: SharedWork, features: Features) -> TaskOutput:
        if self._within_texts:
            scored = text_retrieval.judge(work, self.key, self.encoder, features)
        else:
            scored = self._judge_both_ways(work, features)
        scored.details |= {"data": self.config.data, "split": self.config.split}
        return scored

    def _judge_both_ways(self, work: SharedWork, features: Features) -> TaskOutput:
        samples = features.samples
        texts = [text for sample in samples for text in sample.texts]
        counts = [len(sample.texts) for sample in samples]
        owners = [row for row, count in enumerate(counts) for _ in range(count)]
        embedded = self.encoder.embed_texts(work, texts)
        device = self.encoder.compute.device
        rankings = rank_both_ways(work, self.key, features.vectors, embedded, counts, device)

        def item(row: int) -> dict[str, Any]:
            return {"id": features.ids[row], "key": samples[row].key}

        def caption(row: int) -> dict[str, Any]:
            return item(owners[row]) | {"text": texts[row][: ranking.LONGEST_TEXT_SHOWN]}

        scored = TaskOutput({}, len(samples), features.bad, metadata={"captions": len(texts)})
        scored.details = {"retrievals": {}}
        sides = [(item, caption), (caption, item)]
        for direction, ranked, side in zip(self._directions, rankings, sides, strict=True):
            scored.metrics |= {f"{direction}_{k}": x for k, x in ranked.metrics().items()}
            scored.details["retrievals"][direction] = ranked.examples(*side)
        holders = Counter(text for sample in samples for text in set(sample.texts))
        repeated = sum(holders[text] > 1 for text in texts) / len(texts)
        if repeated > _REPEATS_WORTH_A_NOTE:
            scored.notes.append(
                f"{repeated:.0%} of the captions also belong to another sample. A tie counts "
                "against the model, so recall is low; zero-shot classification suits such data."
            )
        return scored


def rank_both_ways(
    work: SharedWork, name: str, a: Tensor, b: Tensor, counts: Sequence[int], device: torch.device
) -> tuple[Ranking, Ranking]:
    """a finds b, and b finds a. Row i of `a` owns the next `counts[i]` rows of `b`."""
    owned = list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))
    owners = [(row,) for row, count in enumerate(counts) for _ in range(count)]
    return (
        ranking.rank(work, f"{name}.forward", a, b, owned, device),
        ranking.rank(work, f"{name}.backward", b, a, owners, device),
    )
