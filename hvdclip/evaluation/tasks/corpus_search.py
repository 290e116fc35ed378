"""Each query searches a whole corpus, and is scored against graded judgements, as in BEIR."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hvdclip.data.sample import BadRecord, BadSample, Sample
from hvdclip.data.search import SearchDataset
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation.features.encoder import Encoder, describe_bad
from hvdclip.evaluation.features.subset import Subset
from hvdclip.evaluation.metrics import ranking, trec
from hvdclip.evaluation.tasks.base import TaskOutput
from hvdclip.evaluation.tasks.nearest import nearest_documents

METRICS = trec.METRICS
HEADLINE = ("nDCG@10", "MRR@10", "R@1", "Recall@100")
_DEPTH = 1000  # As many results as TREC and BEIR take.
_EXAMPLES = 8


@dataclass
class _Query:
    pair: int | None = None
    """One of its samples, if it has a relevant document."""
    grades: dict[str, tuple[int | None, float]] = field(default_factory=dict)
    """By a document's id: its index in the corpus, and its grade."""
    twin: int | None = None
    """The document that has the same id."""


@dataclass(frozen=True)
class _Hit:
    rank: int
    grade: float
    document: int


class CorpusSearch:
    def __init__(self, dataset: SearchDataset, max_bad_fraction: float) -> None:
        """Refuses judgements that do not fit the texts. It calls no collective."""
        self._dataset, self._bad = dataset, list[BadRecord]()
        self._queries: dict[int, _Query] = {}
        # Of repeated judgements the last counts, as in BEIR.
        for index, judged in sorted(enumerate(dataset.judgements()), key=lambda x: x[1].line):
            is_pair = index < len(dataset)
            if is_pair and None in (judged.query, judged.document):
                self._note_bad(index)
            if judged.query is not None:
                query = self._queries.setdefault(judged.query, _Query())
                query.grades[judged.document_id] = judged.document, judged.grade
                query.pair = index if is_pair else query.pair
        keys = [dataset.queries.read(index).key for index in self._queries]
        for query, twin in zip(self._queries.values(), dataset.find_documents(keys), strict=True):
            query.twin = twin
        if len(self._bad) == len(dataset) or len(self._bad) > max_bad_fraction * len(dataset):
            raise UserError(
                f"{len(self._bad):,} of {len(dataset):,} relevant pairs name an unknown id, over "
                f"--max-bad-fraction {max_bad_fraction:g}. The first is "
                f"{describe_bad(self._bad[0])}"
            )

    def _note_bad(self, index: int) -> None:
        try:
            self._dataset.read(index)
        except BadSample as defect:
            self._bad.append(BadRecord(index, *self._dataset.locate(index), str(defect)))

    def run(self, work: SharedWork, name: str, encoder: Encoder) -> TaskOutput:
        """Every worker must call it."""
        corpus, queries = self._dataset.corpus, list(self._queries.values())
        asked = encoder.extract(work, Subset(self._dataset.queries, list(self._queries)))
        best = nearest_documents(work, name, encoder, asked.vectors, corpus, _DEPTH + 1)
        scores = best.scores.float()  # Rounding in float64 must not part equal texts of two chunks.
        measures, outcomes, own_copies = [], [], 0
        for query, sample, *results in zip(
            queries, asked.samples, scores.numpy(), best.indices.numpy(), strict=True
        ):
            kept = self._without_itself(sample, query, results[1])
            own_copies += len(kept) < len(results[1])
            own_scores, found = (x[kept[:_DEPTH]] for x in results)
            hits = self._hits(query, own_scores, found)
            grades = [grade for _, grade in query.grades.values() if grade > 0]
            measures.append(trec.measure([(x.rank, x.grade) for x in hits], grades))
            if hits:
                rival = next((int(x) for x in found if all(x != y.document for y in hits)), None)
                outcomes.append((min(hits, key=lambda x: x.rank), rival, query, sample))
        metrics = {key: statistics.fmean(x[key] for x in measures) for key in METRICS}
        metadata = {"queries": len(queries), "documents": len(corpus)}
        outcomes.sort(key=lambda x: x[0].rank)
        ends = {"best": outcomes[:_EXAMPLES], "worst": outcomes[::-1][:_EXAMPLES]}
        examples = {end: [self._example(*x) for x in chosen] for end, chosen in ends.items()}
        details = {"retrievals": {"query_to_document": examples}}
        notes = self._notes(own_copies)
        return TaskOutput(metrics, len(queries), self._bad, metadata, details, notes)

    def _without_itself(self, sample: Sample, query: _Query, found: np.ndarray) -> np.ndarray:
        """The places in `found` of all but the query's own copy, which ArguAna's and Quora's
        corpora hold. BEIR drops any document with the query's id, but ids may well be row numbers.
        """
        places, twin = np.arange(len(found)), query.twin
        if twin is None or query.grades.get(sample.key, (None, 0))[1] > 0:
            return places
        text, document = str(sample.content), str(self._dataset.corpus.read(twin).content)
        is_copy = document.endswith(text) and 2 * len(text) > len(document)  # It may have a title.
        return places[found != twin] if is_copy else places

    def _hits(self, query: _Query, scores: np.ndarray, found: np.ndarray) -> list[_Hit]:
        """trec_eval orders a tie by the documents' ids, from the last, which favours no model."""
        corpus, hits = self._dataset.corpus, []
        for key, (document, grade) in query.grades.items():
            if grade > 0 and document is not None and len(at := np.flatnonzero(found == document)):
                tied = found[(scores == scores[at[0]]) & (found != document)].tolist()
                ahead = (scores > scores[at[0]]).sum() + sum(corpus.read(x).key > key for x in tied)
                hits.append(_Hit(int(ahead) + 1, grade, document))
        return hits

    def _example(self, hit: _Hit, rival: int | None, query: _Query, own: Sample) -> dict[str, Any]:
        def shown(sample: Sample) -> dict[str, Any]:
            text = str(sample.content)[: ranking.LONGEST_TEXT_SHOWN]
            return {"id": query.pair, "key": sample.key, "text": text}

        read = self._dataset.corpus.read
        return {
            "query": shown(own),
            "rank": hit.rank,
            "match": shown(read(hit.document)),
            "rival": None if rival is None else shown(read(rival)),
        }

    def _notes(self, own_copies: int) -> list[str]:
        queries = self._queries.values()
        lacking = sum(x is None and grade > 0 for y in queries for x, grade in y.grades.values())
        hopeless = sum(query.pair is None for query in queries)
        counted = {
            "relevant document(s) that the corpus lacks count as not found.": lacking,
            "queries with no relevant document score 0.": hopeless,
            "queries are in the corpus under their own id, which is ignored.": own_copies,
        }
        return [f"{count:,} {words}" for words, count in counted.items() if count]
