"""Each query finds its positives among all the positives and negatives of the data.

Equal queries are one query with all of their positives, and equal documents are one document.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation.features.encoder import Encoder
from hvdclip.evaluation.features.table import Features
from hvdclip.evaluation.metrics import ranking
from hvdclip.evaluation.metrics.ranking import Ranking
from hvdclip.evaluation.tasks.base import TaskOutput

METRICS = (*ranking.METRICS, *ranking.SEARCH_METRICS, "mean_pos", "mean_neg", "margin")
HEADLINE = ("R@1", "R@10", "nDCG@10", "MRR")


def judge(work: SharedWork, name: str, encoder: Encoder, features: Features) -> TaskOutput:
    samples = features.samples
    owners: dict[str, int] = {}
    queries: dict[Any, tuple[int, list[str]]] = {}
    for row, sample in enumerate(samples):
        for text in (*sample.texts, *sample.negatives):
            owners.setdefault(text, row)
        if sample.score is None or sample.score > 0:
            queries.setdefault(sample.content, (row, []))[1].extend(sample.texts)
    if not queries or len(owners) < 2:
        raise UserError(
            "retrieval needs two different documents, and a pair with a score above 0 or with "
            "none. Check the data's columns with `hvdclip check`."
        )
    documents, rows = list(owners), [row for row, _ in queries.values()]
    places = {text: place for place, text in enumerate(documents)}
    answers = [sorted({places[x] for x in texts}) for _, texts in queries.values()]
    asking, found = features.vectors[rows], encoder.embed_texts(work, documents)
    ranked = ranking.rank(work, f"{name}.forward", asking, found, answers, encoder.compute.device)

    def shown(row: int, text: Any) -> dict[str, Any]:
        item = {"id": features.ids[row], "key": samples[row].key}
        return item | {"text": text[: ranking.LONGEST_TEXT_SHOWN]}

    examples = ranked.examples(
        lambda at: shown(rows[at], samples[rows[at]].content),
        lambda at: shown(owners[documents[at]], documents[at]),
    )
    metrics = ranked.metrics() | ranked.search_metrics()
    metrics |= infonce_metrics(asking, found, answers, ranked)
    metadata = {"queries": len(rows), "documents": len(documents)}
    details = {"retrievals": {"query_to_document": examples}}
    return TaskOutput(metrics, len(samples), features.bad, metadata, details)


def infonce_metrics(
    queries: Tensor, documents: Tensor, answers: Sequence[Sequence[int]], ranked: Ranking
) -> dict[str, float]:
    """The mean similarity of right and of wrong pairs, and the mean lead over the hardest wrong."""
    queries, documents = queries.double(), documents.double()
    rows = [row for row, right in enumerate(answers) for _ in right]
    right = torch.sum(queries[rows] * documents[[x for right in answers for x in right]])
    wrong = queries.sum(0) @ documents.sum(0) - right
    rivalled = ranked.margins[ranked.rivals >= 0].double()
    return {
        "mean_pos": float(right) / len(rows),
        "mean_neg": float(wrong) / max(1, len(queries) * len(documents) - len(rows)),
        "margin": float(rivalled.sum()) / max(1, len(rivalled)),
    }
