import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from hvdclip import LPLoss, LPMetrics, UserError
from tests.losses import cases


@pytest.mark.parametrize("name", ["bce", "ce", "mse"])
def test_every_form_of_target_gives_the_same(name):
    x = cases.inputs()
    logits, one_hot = x["logits"], x["one_hot"].detach()
    for target in (one_hot.argmax(1), one_hot.argmax(1).int(), one_hot.bool(), one_hot.long()):
        assert LPLoss(name)(logits, target) == LPLoss(name)(logits, one_hot)
        assert LPMetrics().evaluate_mertics(logits, target.numpy()) == pytest.approx(
            cases.REFERENCE["metrics"]["lp_one_hot"]
        )


@given(st.integers(2, 40), st.integers(1, 50), st.integers(0, 1000))
def test_metrics_are_scikit_learns_with_ties(rows, levels, seed):
    random = np.random.default_rng(seed)
    scores, target = random.integers(levels, size=(rows, 3)), random.integers(2, size=(rows, 3))
    target[:2] = [[0], [1]]
    assert LPMetrics(["map", "mauc"]).evaluate(scores, target) == pytest.approx(
        {"map": average_precision_score(target, scores), "mauc": roc_auc_score(target, scores)}
    )


def test_large_logits_keep_their_order():
    logits = torch.tensor([[30.0], [40.0]])
    assert LPMetrics("mauc").evaluate(logits, torch.tensor([[0], [1]])) == {"mauc": 1}


def test_a_class_without_both_kinds_is_left_out_and_named():
    metrics = LPMetrics(["map", "mauc"])
    assert metrics.evaluate(torch.eye(2, 3), [[1, 0, 1], [0, 0, 1]]) == {"map": 1, "mauc": 1}
    assert metrics.left_out == {"map": [1], "mauc": [1, 2]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LPLoss("hinge"), "bce, ce, mse"),
        (lambda: LPMetrics(["f1"]), "acc, map, mauc"),
        (lambda: LPLoss("ce")(torch.eye(2), torch.tensor([0, 2])), "row 1 has the label 2"),
        (lambda: LPLoss("bce")(torch.eye(2), torch.eye(3)), "rows, classes"),
        (lambda: LPMetrics().evaluate(torch.eye(2), [0, 0]), "mauc needs a class"),
        (lambda: LPMetrics().evaluate(torch.eye(2).log(), [0, 1]), "not finite"),
    ],
)
def test_a_mistake_names_its_remedy(call, message):
    with pytest.raises(UserError, match=message):
        call()
