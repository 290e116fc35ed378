"""The arithmetic of evaluation, on given features."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, ttest_1samp
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, confusion_matrix, top_k_accuracy_score

from hvdclip.elastic.sharing import SharedWork
from hvdclip.evaluation.metrics import intervals, ranking
from hvdclip.evaluation.metrics.classification import Verdicts
from hvdclip.evaluation.probe import logistic
from hvdclip.evaluation.probe.labelled import Labelled
from hvdclip.evaluation.probe.regression import Regression
from hvdclip.evaluation.probe.splitting import split_rows
from hvdclip.evaluation.tasks.retrieval import rank_both_ways
from tests.losses import cases, dense

CPU = torch.device("cpu")


def test_retrieval_matches_the_reference():
    x = cases.inputs()
    rankings = rank_both_ways(SharedWork(), "", x["a"].detach(), x["b"].detach(), [1] * 6, CPU)
    got = {
        f"{direction}_{name}": value
        for direction, ranked in zip(["image_to_text", "text_to_image"], rankings, strict=True)
        for name, value in ranked.metrics().items()
    }
    wanted = cases.REFERENCE["metrics"]["retrieval"]
    assert {name: got[name] for name in wanted} == pytest.approx(wanted, abs=1e-12)


@given(st.lists(st.integers(1, 13), min_size=1, max_size=14), st.integers(1, 300), st.randoms())
def test_ranks_are_those_of_a_full_sort_with_ties_against_the_model(counts, cells, random):
    a, b = (
        torch.tensor([[random.randint(-2, 2) for _ in range(3)] for _ in range(rows)]).float()
        for rows in (len(counts), sum(counts))
    )
    right = np.arange(len(counts))[:, None] == np.repeat(np.arange(len(counts)), counts)
    with mock.patch.object(ranking, "PANEL_CELLS", cells):
        rankings = rank_both_ways(SharedWork(), "", a, b, counts, CPU)
    for ranked, scores, truth in zip(rankings, (a @ b.T, b @ a.T), (right, right.T), strict=True):
        for row, (line, wanted) in enumerate(zip(scores.numpy(), truth, strict=True)):
            places = np.flatnonzero(wanted[np.lexsort((wanted, -line))]) + 1
            precision = sum(n / x for n, x in enumerate(places, 1) if x <= 10) / min(
                10, len(places)
            )
            assert ranked.ranks[row] == places[0]
            assert ranked.precisions[row].item() == pytest.approx(precision)
            assert line[ranked.matches[row]] == line[wanted].max()
            rival = ranked.rivals[row]
            assert rival == -1 if wanted.all() else line[rival] == line[~wanted].max()


def test_a_collapsed_model_scores_no_better_than_chance():
    same = dense.unit_rows(1, 512, 0, torch.float32).detach().repeat(503, 1)
    for ranked in rank_both_ways(SharedWork(), "", same, same, [1] * 503, CPU):
        assert ranked.metrics()["R@10"] <= 10 / 503 and ranked.metrics()["mean_rank"] >= 252
    verdicts = Verdicts.reach([torch.zeros(100, 10)], torch.arange(100) % 10, "abcdefghij")
    assert verdicts.metrics() == pytest.approx(
        {"acc1": 0.1, "acc5": 0.5, "mean_per_class_recall": 0.1}
    )


def test_classification_matches_scikit_learn_and_bounds_its_confusion():
    scores = dense.unit_rows(500, 50, 0).detach()
    labels = torch.cat([torch.arange(50), scores[50:300].argmax(1), torch.arange(200) % 7])
    verdicts = Verdicts.reach(scores.split(64), labels, list(range(50)))
    assert verdicts.metrics() == pytest.approx(
        {
            "acc1": top_k_accuracy_score(labels, scores, k=1),
            "acc5": top_k_accuracy_score(labels, scores, k=5),
            "mean_per_class_recall": balanced_accuracy_score(labels, scores.argmax(1)),
        }
    )
    shown = verdicts.confusion()
    assert len(shown["classes"]) == 40 and set(range(7)) <= set(shown["classes"])
    whole = confusion_matrix(labels, scores.argmax(1))
    assert shown["counts"] == whole[np.ix_(shown["classes"], shown["classes"])].tolist()


def blobs(count, classes, seed=0):
    """Off-centre, badly scaled, and with one feature that never varies."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % classes
    vectors = torch.randn(count, 8, generator=generator) + 1.5 * torch.eye(8)[labels]
    return Labelled(vectors * torch.tensor([10, 1, 0.1, 1, 3, 1, 1, 0]) + 5, labels)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("strength", [1e-3, 1, 1e3])
def test_logistic_regression_finds_scikit_learns_minimum(classes, strength):
    data = blobs(300, classes)
    peer = LogisticRegression(C=1 / strength, tol=1e-10, solver="newton-cholesky")
    wanted = peer.fit(data.vectors.double(), data.targets).predict_proba(data.vectors.double())
    regression = Regression(data, classes, CPU)
    for start in (None, regression.fit(30 * strength)):
        weights = regression.fit(strength, start)
        got = (data.vectors.double() @ weights[:, :-1].T + weights[:, -1]).softmax(1)
        assert np.abs(got.numpy() - wanted).max() < 5e-3


def test_fewer_samples_than_features_have_the_same_minimum():
    torch.manual_seed(0)
    data, others = Labelled(torch.randn(12, 50) + 3, torch.arange(12) % 3), torch.randn(40, 50) + 3
    peer = LogisticRegression(C=10, tol=1e-10, solver="newton-cholesky")
    wanted = peer.fit(data.vectors.double(), data.targets).predict_proba(others.double())
    regression = Regression(data, 3, CPU)
    for start in (None, regression.fit(100)):
        weights = regression.fit(0.1, start)
        got = (others.double() @ weights[:, :-1].T + weights[:, -1]).softmax(1)
        assert np.abs(got.numpy() - wanted).max() < 5e-3


def test_the_sweep_narrows_to_an_eighth_of_a_decade_round_the_best():
    best = logistic.sweep(SharedWork(), "", blobs(60, 5), blobs(400, 5, seed=1), 5, CPU)
    notches = {round(8 * np.log10(strength)) for strength in best.accuracies}
    assert notches >= set(range(-48, 49, 16)) and len(notches) == 15
    assert best.accuracies[best.strength] == max(best.accuracies.values())
    chosen = round(8 * np.log10(best.strength))
    assert notches & {chosen - 1, chosen + 1}


def test_splits_are_stratified_keyed_and_disjoint():
    labels = torch.tensor([0] * 50 + [1] * 10 + [2])
    fitted, held = split_rows(labels, shots=None, hold_out=True, seed=0)
    assert labels[held].bincount().tolist() == [10, 2] and torch.equal(fitted, ~held)
    assert not torch.equal(held, split_rows(labels, shots=None, hold_out=True, seed=1)[1])
    fitted, held = split_rows(labels, shots=8, hold_out=True, seed=0)
    assert labels[fitted].bincount().tolist() == [8, 8, 1]
    assert labels[held].bincount().tolist() == [4, 2] and not (fitted & held).any()
    tags = torch.eye(3, dtype=torch.bool)[labels] | (torch.arange(61) == 3)[:, None]
    fitted, held = split_rows(tags, shots=2, hold_out=False, seed=0)
    assert (tags[fitted].sum(0) >= 2).all() and fitted.sum() <= 6 and not held.any()


def test_intervals_are_scipys():
    for ours, theirs in [
        (intervals.of_accuracy(45 / 53, 53), binomtest(45, 53).proportion_ci(method="wilson")),
        (
            intervals.over_repeats([0.5, 0.6, 0.62]),
            ttest_1samp([0.5, 0.6, 0.62], 0).confidence_interval(),
        ),
    ]:
        assert (ours["low"], ours["high"]) == pytest.approx(tuple(theirs))
    agreed = intervals.over_repeats([0.5, 0.5])
    assert agreed["low"] == agreed["high"] == 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_candidates_tie_in_whichever_column_they_are(dtype):
    generator = torch.Generator().manual_seed(0)
    for count in range(2, 40):
        queries = torch.randn(count, 32, dtype=dtype, generator=generator)
        candidates = torch.randn(32, dtype=dtype, generator=generator).repeat(count, 1)
        answers = [[x] for x in range(count)]
        ranked = ranking.rank(SharedWork(), "ties", queries, candidates, answers, CPU)
        assert ranked.ranks.tolist() == [count] * count
