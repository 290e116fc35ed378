"""How well the similarity of two texts follows the score that people gave the pair."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from torch import Tensor

from hvdclip.config.evaluation import TaskConfig
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation.features.encoder import Encoder
from hvdclip.evaluation.features.items import Items
from hvdclip.evaluation.features.table import Features
from hvdclip.evaluation.tasks.base import SingleDatasetTask, TaskOutput

_MEASURES = ("cosine", "euclidean", "manhattan", "dot_product")
_ROUNDING = 1e-6


class Similarity(SingleDatasetTask):
    kind = "sts"
    needs = ("scores",)
    metrics = tuple(f"{kind}_{name}" for kind in ("pearson", "spearman") for name in _MEASURES)

    def __init__(self, config: TaskConfig, encoder: Encoder) -> None:
        super().__init__(config, encoder)
        if len(self.dataset.info.score_values or ()) == 1:
            raise UserError(
                f"every pair of {config.data} has the same score, so nothing can correlate with "
                "it. For pairs that all match, use --task retrieval."
            )

    def run(self, work: SharedWork, output: Path | None = None) -> TaskOutput:
        return self.judge(work, self.encoder.extract(work, self.dataset))

    def items(self, work: SharedWork) -> Items:
        """Each pair counts, whichever texts it shares with others."""
        return Items(self.dataset, range(len(self.dataset)))

    def judge(self, work: SharedWork, features: Features) -> TaskOutput:
        samples = features.samples
        seconds = self.encoder.embed_texts(work, [sample.texts[0] for sample in samples])
        metrics = correlations(features.vectors, seconds, np.array([x.score for x in samples]))
        scored = TaskOutput(dict.fromkeys(self.metrics, 0.0) | metrics, len(samples), features.bad)
        if len(metrics) < len(self.metrics):
            scored.notes.append("the similarities or the scores do not vary, which counts as 0.")
        return scored


def correlations(first: Tensor, second: Tensor, scores: np.ndarray) -> dict[str, float]:
    """Those that exist: nothing correlates with a constant."""
    from scipy.stats import pearsonr, spearmanr

    a, b = first.double().numpy(), second.double().numpy()
    dots = (a * b).sum(1)
    cosines = dots / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)).clip(min=1e-12)
    measures = [cosines, -np.linalg.norm(a - b, axis=1), -np.abs(a - b).sum(1), dots]
    return {
        f"{kind}_{name}": float(correlate(scores, values).statistic)
        for kind, correlate in (("pearson", pearsonr), ("spearman", spearmanr))
        for name, values in zip(_MEASURES, measures, strict=True)
        if np.ptp(values) > _ROUNDING and np.ptp(scores) > 0
    }
