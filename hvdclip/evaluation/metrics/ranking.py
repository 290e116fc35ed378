"""Where each query's right answers rank among all candidates, a panel of queries at a time."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdclip.elastic.sharing import SharedWork
from hvdclip.evaluation.features.table import join_columns

PANEL_CELLS = 1 << 25
_DEPTH = 10
_RECALLS = (1, 5, 10)
METRICS = (*(f"R@{k}" for k in _RECALLS), "mean_rank", "median_rank", f"mAP@{_DEPTH}")
SEARCH_METRICS = (f"nDCG@{_DEPTH}", "MRR", f"MRR@{_DEPTH}")
LONGEST_TEXT_SHOWN = 300
_EXAMPLES = 8


@dataclass(frozen=True)
class Ranking:
    """One row a query. A wrong candidate that ties with a right one ranks above it."""

    ranks: Tensor
    """Of the best right answer, from 1."""
    precisions: Tensor
    """Average precision over the first ten places."""
    gains: Tensor
    """Normalised discounted gain over those places."""
    matches: Tensor
    """The best right answer."""
    rivals: Tensor
    """The best wrong one, or -1 where there is none."""
    margins: Tensor
    """How much more similar the match is than the rival."""

    def metrics(self) -> dict[str, float]:
        ranks = self.ranks.numpy()
        recalls = [np.mean(ranks <= k) for k in _RECALLS]
        values = [*recalls, ranks.mean(), np.floor(np.median(ranks)), self.precisions.mean()]
        return {name: float(value) for name, value in zip(METRICS, values, strict=True)}

    def search_metrics(self) -> dict[str, float]:
        reciprocals = 1 / self.ranks.double()
        values = [self.gains, reciprocals, reciprocals * (self.ranks <= _DEPTH)]
        return {name: float(x.mean()) for name, x in zip(SEARCH_METRICS, values, strict=True)}

    def examples(
        self, query: Callable[[int], Any], candidate: Callable[[int], Any]
    ) -> dict[str, Any]:
        """The best and the worst queries, as the two functions describe their rows."""
        by_margin = self.margins.argsort(descending=True, stable=True)
        order = by_margin[self.ranks[by_margin].argsort(stable=True)]

        def example(row: int) -> dict[str, Any]:
            rival = int(self.rivals[row])
            return {
                "query": query(row),
                "rank": int(self.ranks[row]),
                "match": candidate(int(self.matches[row])),
                "rival": None if rival < 0 else candidate(rival),
            }

        best, worst = order[:_EXAMPLES].tolist(), order[-_EXAMPLES:].flip(0).tolist()
        return {"best": list(map(example, best)), "worst": list(map(example, worst))}


def rank(
    work: SharedWork,
    name: str,
    queries: Tensor,
    candidates: Tensor,
    answers: Sequence[Sequence[int]],
    device: torch.device,
) -> Ranking:
    """By dot product. `answers` lists each query's right candidates. Every worker must call it."""
    size = max(1, min(1024, PANEL_CELLS // len(candidates)))

    def rank_panels(mine: Sequence[int]) -> Iterator[dict[str, Tensor]]:
        everyone = candidates.to(device)
        copies, originals = repeated_rows(candidates).to(device)
        memory = everyone.new_empty(min(size, len(queries)), len(everyone))
        for rows in (slice(panel * size, (panel + 1) * size) for panel in mine):
            panel = queries[rows].to(device)
            scores = torch.mm(panel, everyone.T, out=memory[: len(panel)])
            # A product may round its columns differently, but equal candidates must tie.
            scores[:, copies] = scores[:, originals]
            yield {k: x.cpu() for k, x in vars(_rank_panel(scores, answers[rows])).items()}

    return Ranking(**join_columns(work.map(name, -(-len(queries) // size), rank_panels)))


def repeated_rows(vectors: Tensor) -> Tensor:
    """[2, n]: the rows that equal an earlier one, and the first such row for each."""
    firsts: dict[bytes, int] = {}
    digests = (hashlib.blake2b(row.tobytes(), digest_size=16).digest() for row in vectors.numpy())
    pairs = ((row, firsts.setdefault(digest, row)) for row, digest in enumerate(digests))
    return torch.tensor([x for x in pairs if x[0] != x[1]], dtype=torch.int64).view(-1, 2).T


def _rank_panel(scores: Tensor, answers: Sequence[Sequence[int]]) -> Ranking:
    """Spoils `scores`."""
    device, most = scores.device, max(map(len, answers))
    counts = torch.tensor([len(x) for x in answers], device=device)
    is_padding = torch.arange(most, device=device) >= counts[:, None]
    # Short lists repeat their first answer. A caption may be right for thousands of samples.
    at = torch.arange(most, device=device) * ~is_padding + (counts.cumsum(0) - counts)[:, None]
    padded = torch.tensor([x for row in answers for x in row], device=device)[at]
    right = scores.gather(1, padded).masked_fill_(is_padding, -math.inf)
    right, order = right.topk(min(_DEPTH, most))
    wrong, rivals = scores.scatter_(1, padded, -math.inf).topk(min(_DEPTH, scores.shape[1]))
    found = torch.arange(1, right.shape[1] + 1, device=device, dtype=torch.float64)
    places = found + (wrong[:, None, :] >= right[:, :, None]).sum(2)
    counted = (places <= _DEPTH) & (right > -math.inf)
    ideal = (1 / (found + 1).log2()).cumsum(0)
    # In place and in parts: a mask would be widened to int64, and float32 counts only to 2²⁴.
    ahead = sum(part.sum(1).long() for part in scores.ge_(right[:, :1]).split(1 << 24, dim=1))
    return Ranking(
        ranks=torch.as_tensor(ahead) + 1,
        precisions=(found / places * counted).sum(1) / counts.clamp(max=_DEPTH),
        gains=(counted / (places + 1).log2()).sum(1) / ideal[counts.clamp(max=_DEPTH) - 1],
        matches=padded.gather(1, order[:, :1])[:, 0],
        rivals=torch.where(wrong[:, 0] > -math.inf, rivals[:, 0], -1),
        margins=right[:, 0] - wrong[:, 0],
    )
