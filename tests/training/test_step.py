"""The step's gradients against one dense pass through open_clip's own forward."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from hvdclip.config.data import ReadConfig
from hvdclip.config.loss import LossConfig
from hvdclip.config.model import ModelConfig, TowerConfig
from hvdclip.config.training import GradientConfig, OptimizerConfig, ScheduleConfig
from hvdclip.data.loader import Loader
from hvdclip.data.opening import open_dataset
from hvdclip.models.compute import Compute
from hvdclip.models.registry import build_model
from hvdclip.training.adamw import build_adamw, with_presets
from hvdclip.training.objectives.choice import build_objective
from hvdclip.training.objectives.trace import trace_objective
from hvdclip.training.optimizer import trained_parameters
from hvdclip.training.prefetcher import MicroBatch
from hvdclip.training.schedule import Schedule
from hvdclip.training.shares import even_shares, micro_batches, own_rows
from hvdclip.training.step import TrainStep
from tests.datasets import write_model
from tests.ready_batches import take_step

RESNET = {
    "layers": [1, 1, 1, 1],
    "width": 8,
    "head_width": 64,
    "image_size": 64,
    "patch_size": None,
}
CUTS = [range(0, 3), range(3, 8), range(8, 10)]
CASES = {
    "plain": ({}, {}, {}),
    "siglip": ({}, {}, {"siglip": True}),
    "checkpointing": ({}, {"grad_checkpointing": True}, {}),
    "locked pictures": ({}, {"lock_image": True}, {}),
    "both locked": (
        {},
        {"lock_image": True, "lock_text": True, "lock_text_unlocked_layers": 1},
        {},
    ),
    "own text tower": ({"custom_text": True, "vision": {"ls_init_value": 0.5}}, {}, {}),
    "oblong patches": (
        {"vision": {"image_size": [19, 16], "patch_size": [6, 4]}, "quick_gelu": True},
        {},
        {},
    ),
    "no fast path": ({"vision": {"pool_type": "avg"}, "text": {"no_causal_mask": True}}, {}, {}),
    "batch norm": ({"vision": RESNET}, {}, {}),
}


def dense_loss(network, tokenizer, pieces, siglip):
    """Batch norm sees each piece by itself; all else is as for one batch."""
    statistics = [
        torch.tensor(network.visual.preprocess_cfg[x], dtype=torch.float64) for x in ("mean", "std")
    ]
    pictures = [torch.from_numpy(np.stack(x.inputs)).double() / 255 for x in pieces]
    pictures = [((x - statistics[0]) / statistics[1]).permute(0, 3, 1, 2) for x in pictures]
    encoded = {i: network.encode_image(pictures[i], normalize=True) for i in (0, 2, 1)}
    a = torch.cat([encoded[i] for i in range(3)])
    b = network.encode_text(
        tokenizer([s.texts[0] for x in pieces for s in x.samples]), normalize=True
    )
    logits = network.logit_scale.exp() * a @ b.T
    if siglip:
        signs = 2 * torch.eye(len(a)) - 1
        return -F.logsigmoid(signs * (logits + network.logit_bias)).sum() / len(a)
    targets = torch.arange(len(a))
    return (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2


@pytest.mark.parametrize("case", CASES)
def test_gradients_are_those_of_one_dense_pass(training, tmp_path, case):
    architecture, towers, loss = CASES[case]
    model = build_model(
        ModelConfig(model=write_model(tmp_path, **architecture)), LossConfig(**loss)
    )
    model.configure_training(TowerConfig(**towers))
    compute = Compute(torch.device("cpu"), "fp64")
    compute.place(model.network)
    assert model.b.fast == (case != "no fast path")
    assert model.a.fast == (case not in ("no fast path", "batch norm"))
    source = open_dataset(str(training.data), ReadConfig())
    objective = build_objective(LossConfig(**loss), model, source)
    loader = Loader(source, model.a.transform(), workers=0)
    ids = np.array([0, 84, 1, 2, 86, 170, 3, 4, 5, 6])  # Ids 84 apart have the same caption.
    pieces = [loader.submit(ids[list(cut)], seed=0, epoch=0).result() for cut in CUTS]

    dense = copy.deepcopy(model.network)
    expected_loss = dense_loss(dense, model.b.tokenizer, pieces, "siglip" in loss)
    expected_loss.backward()
    expected = {k: x.grad for k, x in dense.named_parameters() if x.grad is not None}

    trace = trace_objective(objective, compute, loader, source)
    adamw = build_adamw(trained_parameters(model.network), with_presets(OptimizerConfig(), None))
    train_step = TrainStep(objective, trace, compute, adamw, GradientConfig())
    found = {}
    train_step.optimizer.register_step_pre_hook(
        lambda *_: found.update({k: x.grad.clone() for k, x in trace.parameters.items()})
    )
    work = [
        MicroBatch(c.start, x.ids, objective.collate(x)) for c, x in zip(CUTS, pieces, strict=True)
    ]
    outcome = take_step(train_step, work)

    assert outcome.loss == pytest.approx(expected_loss.item(), abs=1e-10)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-10)
    norm = torch.cat([x.flatten() for x in expected.values()]).norm()
    assert outcome.grad_norm == pytest.approx(norm.item(), rel=1e-10)
    # Encoding a micro-batch again must leave running statistics alone.
    torch.testing.assert_close(dict(model.network.named_buffers()), dict(dense.named_buffers()))
    # No weight has moved, so a second step shows any gradient that the first left behind.
    take_step(train_step, work, step=1)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-10)


@given(st.integers(1, 200), st.integers(1, 40), st.integers(1, 9), st.booleans())
def test_plans_cover_the_batch_once_and_evenly(total, limit, size, fixed):
    shares = even_shares(total, size, limit if fixed else 1)
    plans = [micro_batches(own_rows(shares, rank), limit) for rank in range(size)]
    pieces = [piece for plan in plans for piece in plan]
    assert [row for piece in pieces for row in piece] == list(range(total))
    assert all(0 < len(piece) <= limit for piece in pieces)
    loads = [len(plan) if fixed else sum(map(len, plan)) for plan in plans]
    assert max(loads) - min(loads) <= 1
    assert not fixed or pieces == micro_batches(range(total), limit)


def rates(steps=12, **settings):
    schedule = Schedule(ScheduleConfig(steps=steps, **settings), peak=1.0, steps_per_epoch=4)
    return [schedule.lr(step) for step in range(steps)]


def test_schedules():
    values = json.loads((Path(__file__).parents[1] / "reference-values.json").read_text())
    for cycles in (0.5, 1.5):
        expected = pytest.approx(values["lr_factor"][f"warmup_3_of_12_cycles_{cycles}"], abs=1e-12)
        assert rates(warmup=3, lr_cycles=cycles) == expected
        assert rates(warmup=0.25, lr_cycles=cycles) == expected
    assert rates(4, warmup=2, lr_scheduler="const") == [0, 0.5, 1, 1]
    cooled = rates(8, warmup=0, lr_scheduler="const-cooldown", epochs_cooldown=1)
    assert cooled == [1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(
    ("vision", "expected"),
    [
        ({"width": 768, "layers": 1}, (5e-4, 0.98, 1e-6)),
        ({"width": 1024, "layers": 1}, (4e-4, 0.98, 1e-6)),
        (RESNET, (5e-4, 0.999, 1e-8)),
    ],
)
def test_presets_follow_the_architecture_and_not_its_name(tmp_path, vision, expected):
    model = build_model(ModelConfig(model=write_model(tmp_path / "ViT-L-14", vision)))
    config = with_presets(OptimizerConfig(), model.vit_width)
    assert (config.lr, config.beta2, config.eps) == expected
    assert with_presets(OptimizerConfig(lr=0.0), model.vit_width).lr == 0
    parameters = dict(model.network.named_parameters())
    free, decayed = build_adamw(parameters, config).param_groups
    assert (free["weight_decay"], decayed["weight_decay"]) == (0, 0.2)
    assert {id(x) for x in free["params"]} == {id(x) for x in parameters.values() if x.ndim < 2}


@pytest.mark.parametrize(("siglip", "highest"), [(False, np.log(100)), (True, 9.0)])
def test_the_temperature_is_clamped(training, siglip, highest):
    model = build_model(ModelConfig(model=training.model), LossConfig(siglip=siglip))
    assert model.network.logit_scale.exp().item() == pytest.approx(10 if siglip else 1 / 0.07)
    for start, end in [(9.0, highest), (-1.0, 0.0)]:
        model.network.logit_scale.data.fill_(start)
        model.clamp_temperatures()
        assert model.network.logit_scale.item() == pytest.approx(end)
