"""The weighted k-NN classifier of Wu et al. (2018), with which DINO judges features."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hvdclip.elastic.sharing import SharedWork
from hvdclip.evaluation.probe.labelled import Labelled

_TEMPERATURE = 0.07
_QUERIES_AT_ONCE, _REFERENCES_AT_ONCE = 1024, 16384


def vote(
    work: SharedWork,
    name: str,
    references: Labelled,
    queries: Tensor,
    *,
    k: int,
    classes: int,
    device: torch.device,
) -> Tensor:
    """Each query's class, or with several labels each class's share of the vote, [n, classes].

    The `k` references of the highest cosine vote with exp(cosine / 0.07).
    Every worker must call it.
    """
    panels, multi_label = queries.split(_QUERIES_AT_ONCE), references.targets.ndim == 2

    def vote_on(mine: Sequence[int]) -> Iterator[Tensor]:
        for panel in mine:
            cosines, rows = _nearest(F.normalize(panels[panel].to(device)), references.vectors, k)
            weights, targets = (cosines / _TEMPERATURE).softmax(1), references.targets[rows]
            if multi_label:
                yield (weights[:, :, None] * targets).sum(1)
            else:
                yield (
                    weights.new_zeros(len(rows), classes)
                    .scatter_add_(1, targets, weights)
                    .argmax(1)
                )

    return torch.cat(work.map(name, len(panels), vote_on, slow=True))


def _nearest(queries: Tensor, references: Tensor, k: int) -> tuple[Tensor, Tensor]:
    cosines, rows = [], []
    for start in range(0, len(references), _REFERENCES_AT_ONCE):
        piece = F.normalize(references[start : start + _REFERENCES_AT_ONCE].to(queries))
        best, places = (queries @ piece.T).topk(min(k, len(piece)))
        cosines.append(best)
        rows.append(places + start)
    best, places = torch.cat(cosines, 1).topk(min(k, len(references)))
    return best.cpu(), torch.cat(rows, 1).gather(1, places).cpu()
