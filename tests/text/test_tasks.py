"""The metrics of text tasks, against the reference values, SciPy and scikit-learn."""

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from sklearn.metrics import ndcg_score

from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation.metrics import ranking
from hvdclip.evaluation.tasks.similarity import correlations
from hvdclip.evaluation.tasks.text_retrieval import infonce_metrics
from tests.evaluation.labelled import write_table
from tests.losses import cases
from tests.text.encoders import WORDS, triplets, write_lines


def test_paired_and_infonce_metrics_match_the_reference():
    given = cases.REFERENCE["inputs"]
    a, b, negatives = (torch.tensor(given[x], dtype=torch.float64) for x in ("a", "b", "negatives"))
    wanted = cases.REFERENCE["metrics"]
    assert correlations(a, b, np.array(given["scores"])) == pytest.approx(
        wanted["paired"], abs=1e-9
    )
    documents, answers = torch.cat([b, negatives.flatten(0, -2)]), [[x] for x in range(6)]
    ranked = ranking.rank(SharedWork(), "", a, documents, answers, torch.device("cpu"))
    found = infonce_metrics(a, documents, answers, ranked)
    assert found == pytest.approx(wanted["infonce"], abs=1e-9)


def test_sts(evaluate, embed, tables, tmp_path):
    metrics = evaluate("eval", "--task", "sts", "--data", tables["scored"])["metrics"]
    first, second, _ = zip(*triplets(48), strict=True)
    cosines = (embed(first, "query: ") * embed(second)).sum(1)
    scores = np.arange(48) % 6
    assert len(metrics) == 8
    assert metrics["spearman_cosine"] == pytest.approx(spearmanr(cosines, scores).statistic)
    assert metrics["pearson_cosine"] == pytest.approx(np.corrcoef(cosines, scores)[0, 1])
    same = write_lines(tmp_path / "same.jsonl", [{"a": "x", "b": "y", "score": x} for x in (1, 2)])
    result = evaluate("eval", "--task", "sts", "--data", same)
    assert set(result["metrics"].values()) == {0} and "do not vary" in result["notes"][0]
    with pytest.raises(UserError, match="sts needs scores"):
        evaluate("eval", "--task", "sts", "--data", tables["pairs"])


def test_retrieval_merges_equal_texts_and_ranks_negatives_too(evaluate, embed, tmp_path):
    rows = list(triplets(30))
    rows += [(rows[n][0], rows[n + 1][1], []) for n in range(12)]
    lines = [{"query": a, "response": b, "rejected_response": c} for a, b, c in rows]
    result = evaluate(
        "eval", "--task", "retrieval", "--data", write_lines(tmp_path / "a.jsonl", lines)
    )
    queries, documents = list({x[0] for x in rows}), list({t for x in rows for t in [x[1], *x[2]]})
    right = np.array([[(q, d) in {x[:2] for x in rows} for d in documents] for q in queries])
    scores = embed(queries, "query: ") @ embed(documents).T
    ranks = 1 + (scores > np.where(right, scores, -1).max(1, keepdims=True)).sum(1)
    wanted = {
        "nDCG@10": ndcg_score(right, scores, k=10),
        "MRR": np.mean(1 / ranks),
        "MRR@10": np.mean((ranks <= 10) / ranks),
        "R@5": np.mean(ranks <= 5),
        "mean_pos": scores[right].mean(),
        "mean_neg": scores[~right].mean(),
    }
    assert 0 < wanted["MRR@10"] < wanted["MRR"]
    assert {name: result["metrics"][name] for name in wanted} == pytest.approx(wanted)
    assert (result["queries"], result["documents"]) == right.shape


def test_texts_are_classified_zero_shot_and_by_a_probe(evaluate, embed, tmp_path):
    classes = WORDS[:3]
    for split, seed in [("train", 1), ("test", 2)]:
        texts = [f"{classes[n % 3]} " * 3 + x[1] for n, x in enumerate(triplets(45, seed))]
        rows = [[text, classes[n % 3]] for n, text in enumerate(texts)]
        data = write_table(tmp_path / f"{split}.csv", [["text", "label"], *rows])
    guesses = (embed(texts, "query: ") @ embed(classes).T).argmax(1)
    metrics = evaluate("eval", "--task", "zeroshot", "--data", data)["metrics"]
    assert metrics["acc1"] == pytest.approx(np.mean(guesses == np.arange(45) % 3))
    probe = evaluate("probe", "--train-data", tmp_path / "train.csv", "--test-data", data)
    assert probe["metrics"]["lp_acc1"] > 0.8


def test_a_row_for_each_positive_scores_exactly_like_a_list_of_them(evaluate, tmp_path):
    rows = list(triplets(20))
    lists = [{"anchor": a, "positive": [b, rows[n - 1][1]]} for n, (a, b, _) in enumerate(rows)]
    singles = [x | {"positive": text} for x in lists for text in x["positive"]]
    grouped, result = (
        evaluate("eval", "--task", "retrieval", "--data", write_lines(tmp_path / name, lines))
        for name, lines in [("lists.jsonl", lists), ("singles.jsonl", singles)]
    )
    assert (result["metrics"], result["samples"]) == (grouped["metrics"], grouped["samples"])
