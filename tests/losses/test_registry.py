import pytest
import torch

import hvdclip
from hvdclip.errors import UserError
from hvdclip.losses.base import LabelRange, LossSignature
from tests.losses import cases

X = torch.eye(3)


@hvdclip.register_loss("test_hinge", takes=["a", "b", "labels"], label_range=(0, 5))
def hinge(left, right, stars, margin=1.0):
    return (margin - stars * (left * right).sum(1)).relu().mean()


def unregistered(left, right, logit_scale, negatives=None, power=2):
    return logit_scale * (left - right).pow(power).sum()


def test_a_users_function_takes_options_and_states_its_inputs():
    for name in ("test_hinge", f"{__name__}:hinge"):
        loss = hvdclip.get_loss(name, margin=3)
        assert loss.takes == LossSignature(("a", "b", "labels"), labels=LabelRange(0, 5))
        assert loss(X, X, stars=torch.ones(3)) == 2
    found = hvdclip.get_loss(f"{__name__}:unregistered")
    assert found.takes == LossSignature(("a", "b", "logit_scale"), ("negatives",))


@pytest.mark.parametrize(
    ("name", "options", "case"),
    [
        ("clip", {}, "clip"),
        ("clip", {"mlp_loss": True}, "clip_mlp"),
        ("siglip", {}, "siglip"),
        ("infonce", {"temperature": 0.05}, "infonce"),
        ("online_contrastive", {}, "online_contrastive"),
        ("loss_scale", {}, "loss_scale"),
    ],
)
def test_a_trainer_can_call_any_loss_from_what_it_takes(name, options, case):
    x = cases.inputs()
    offered = x | {"logit_scale": x["scale"], "logit_scale_t": x["scale_t"]}
    offered |= {"logit_bias": x["bias"], "labels": x["binary"]}
    loss = hvdclip.get_loss(name, **options)
    assert loss(*loss.takes.pick(offered)).item() == pytest.approx(cases.expected(case, (0, 6))[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hvdclip.get_loss("clp"), "Use one of: clip, contrastive"),
        (lambda: hvdclip.get_loss("no.such:Loss"), "PYTHONPATH"),
        (lambda: hvdclip.get_loss("infonce", temp=1), "'temp'"),
        (lambda: hvdclip.get_loss("test_hinge", slack=1), "'slack'"),
        (lambda: hvdclip.register_loss("clip")(hinge), "is taken"),
        (lambda: hvdclip.register_loss("x", takes=["stars"]), "unknown loss input"),
        (lambda: hvdclip.InfoNCELoss(temperature=0), "above 0"),
        (lambda: hvdclip.InfoNCELoss()(X, X, X, [1, 1, 2]), "sum to 3"),
        (lambda: hvdclip.InfoNCELoss(in_batch=False)(X, X, X[:2]), "Pass negative_counts"),
        (lambda: hvdclip.InfoNCELoss()(X, X, X[None]), "one flat"),
        (lambda: hvdclip.ClipLoss()(X, X, 1.0, a_ids=[1, 2]), "2 numbers for 3 rows"),
        (lambda: hvdclip.ClipLoss()(X, X, 1.0, b_ids=[0.1, 0.2, 0.3]), "one integer for each"),
        (lambda: hvdclip.ClipLoss()(X, X), "logit_scale is missing"),
        (lambda: hvdclip.ClipLoss(mlp_loss=True)(X, X, 1.0), "needs a_mlp"),
        (lambda: hvdclip.ClipLoss("world")(X, X, 1.0), "single_process_group"),
        (lambda: hvdclip.get_loss("cosine_similarity")(X, X, [0, 4.2, 1]), "row 1 .* -1 and 1"),
        (lambda: hvdclip.get_loss("contrastive")(X, X, [0, 1, 0.5]), "row 2 .* 0 or 1"),
        (lambda: hvdclip.get_loss("loss_scale")(X[None], torch.tensor([[0, 1, 3]])), "position 2"),
    ],
)
def test_a_mistake_names_its_remedy(call, message):
    with pytest.raises(UserError, match=message):
        call()
