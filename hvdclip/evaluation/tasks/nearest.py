"""Each query's nearest documents, in a corpus whose vectors need not fit in memory."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hvdclip.data.dataset import Dataset
from hvdclip.elastic.sharing import SharedWork
from hvdclip.evaluation.features import encoder as encoding
from hvdclip.evaluation.features.table import Parcel, join_columns
from hvdclip.evaluation.metrics.ranking import PANEL_CELLS, repeated_rows

_MOST_CHUNKS = 128  # Each nests a call.
_NO_PAIRS = torch.empty(0, 2, dtype=torch.int64)
_PAIRS_AT_ONCE = 1 << 14


class Nearest(NamedTuple):
    scores: Tensor
    indices: Tensor
    """Both are [queries, up to depth], best first."""
    pair_scores: Tensor


def nearest_documents(
    work: SharedWork,
    name: str,
    encoder: encoding.Encoder,
    queries: Tensor,
    corpus: Dataset | Sequence[str],
    depth: int,
    *,
    pairs: Tensor = _NO_PAIRS,
) -> Nearest:
    """It also scores the [n, 2] `pairs` of a query and a document. Every worker must call it."""
    size = max(encoding.CHUNK_ROWS, -(-len(corpus) // _MOST_CHUNKS))

    def best_up_to(start: int) -> Parcel:
        """As nested stages, only the latest result is kept, and a reset goes on from it."""
        before = functools.partial(best_up_to, start - size)
        earlier = work.once(f"{name}.{start}.before", before) if start else None
        rows = range(start, min(start + size, len(corpus)))
        vectors = encoder.embed_texts(work, [_text_of(corpus, x) for x in rows])
        best = _search(work, f"{name}.{start}", queries, vectors, depth, encoder.compute.device)
        best["indices"] += start
        paired = earlier["pair_scores"].clone() if earlier else queries.new_zeros(len(pairs))
        here = ((start <= pairs[:, 1]) & (pairs[:, 1] < rows.stop)).nonzero()[:, 0]
        for part in here.split(_PAIRS_AT_ONCE):
            paired[part] = (queries[pairs[part, 0]] * vectors[pairs[part, 1] - start]).sum(1)
        if earlier is None:
            return best | {"pair_scores": paired}
        both = {key: torch.cat([earlier[key], best[key]], dim=1) for key in best}
        order = both["scores"].argsort(dim=1, descending=True, stable=True)[:, :depth]
        return {key: x.gather(1, order) for key, x in both.items()} | {"pair_scores": paired}

    best = work.once(name, functools.partial(best_up_to, (len(corpus) - 1) // size * size))
    return Nearest(**best)


def _text_of(corpus: Dataset | Sequence[str], index: int) -> str:
    return str(corpus.read(index).content) if isinstance(corpus, Dataset) else corpus[index]


def _search(
    work: SharedWork, name: str, queries: Tensor, vectors: Tensor, depth: int, device: torch.device
) -> Parcel:
    size = max(1, min(1024, PANEL_CELLS // len(vectors)))

    def search_panels(mine: Sequence[int]) -> Iterator[Parcel]:
        everyone = vectors.to(device)
        copies, originals = repeated_rows(vectors).to(device)
        for panel in mine:
            scores = queries[panel * size : (panel + 1) * size].to(device) @ everyone.T
            # A product may round its columns differently, but equal documents must tie.
            scores[:, copies] = scores[:, originals]
            scores, indices = scores.topk(min(depth, len(vectors)))
            yield {"scores": scores.cpu(), "indices": indices.cpu()}

    return join_columns(work.map(name, -(-len(queries) // size), search_panels))
