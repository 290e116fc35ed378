"""In one process: the gradient is the true one, and what cannot be repeated is refused."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hvdclip.errors import JobStop, UserError
from hvdclip.runs.checkpoints import read_weights
from hvdclip.training.bitwise.scales import GradientScales
from tests.api import parts
from tests.bitwise.runs import BITWISE, assert_same_bits
from tests.multitask.corpus import write_coca
from tests.runs import assert_same_run, last_checkpoint, records


def test_it_is_the_dense_loop_in_float64(tmp_path):
    ours, dense = parts.Towers(), parts.Towers()
    run = parts.train(tmp_path, ours, optimizer=parts.sgd, bitwise=True)
    losses = parts.train_densely(dense, parts.Pairs(), parts.sgd)
    assert [x["loss"] for x in records(run.path)] == pytest.approx(losses, rel=1e-9)
    parts.assert_same_weights(ours, dense)


@pytest.mark.parametrize("is_coca", [False, True])
def test_it_is_the_plain_run_in_float64(training, tmp_path, is_coca):
    """With a large embedding table, and with a loss for each sample."""
    flags = ["--steps", 6, *(["--model", write_coca(tmp_path / "coca")] * is_coca)]
    ours = training.here(tmp_path / "ours", *BITWISE, *flags)
    assert_same_run(ours, training.here(tmp_path / "plain", *flags))


@pytest.mark.parametrize(("pieces", "bound"), [(4, 1e-6), (256, 3e-5)])
def test_the_gradient_is_close_to_the_float64_sum(tmp_path, pieces, bound):
    model, terms, errors = parts.Towers(), [], []
    weight = model.a[0].weight
    weight.register_hook(lambda x: terms.append(x.double()))

    class Comparing(torch.optim.SGD):
        def step(self):
            exact = sum(terms[-pieces:])
            errors.append(float((weight.grad - exact).norm() / exact.norm()))
            super().step()

    flags = {"global_batch_size": 256, "batch_size": 256 // pieces, "steps": 3, "bitwise": True}
    flags |= {"precision": "fp32", "check_every_steps": 0, "workers": 0}
    parts.train(tmp_path, model, parts.Pairs(256), optimizer=lambda x: Comparing(x, 0.01), **flags)
    assert len(errors) == 3 and 0 < max(errors) < bound


@given(st.lists(st.floats(1e-30, 1e30) | st.just(0.0), min_size=2, max_size=2))
def test_measured_scales_fit_and_others_only_if_nothing_overflows(bounds):
    scales, (before, now) = GradientScales(["x"], torch.float32), np.array(bounds)[:, None]
    scales.remember(before)
    assert scales.fit(scales.exponents(now), now)
    if scales.fit(exponents := scales.exponents(), now) and now:
        assert 2**14 < np.ldexp(now, exponents) < 2**31
    scales.remember(now)
    assert scales.fit(scales.exponents(), now)


def test_a_spike_is_redone_with_its_own_scales(tmp_path):
    factors, runs = [], []

    def loss(a, b, logit_scale):
        return parts.clip_loss(a, b, logit_scale) * factors[-1]

    def spike(record):
        factors.append(1e6 if record["step"] == 3 else 1.0)

    for bitwise in (True, False):
        factors.append(1.0)
        flags = {"bitwise": bitwise, "name": str(bitwise), "grad_clip_norm": 1}
        runs.append(parts.train(tmp_path, loss=loss, callbacks=[spike], **flags).path)
    assert_same_run(*runs)
    assert [x["rescaled"] for x in records(runs[0])[3:5]] == [True, True]


class Counting(parts.Towers):
    def __init__(self):
        super().__init__()
        self.calls = []

    def forward(self, *inputs):
        self.calls.append(torch.is_grad_enabled())
        return super().forward(*inputs)


@pytest.mark.parametrize(("megabytes", "encodings"), [(None, 3), (0, 5)])
def test_graphs_are_kept_as_far_as_there_is_room(tmp_path, megabytes, encodings):
    model, by_step = Counting(), []

    def note(record):
        by_step.append(None if record["rescaled"] else list(model.calls))
        model.calls.clear()

    flags = {"graph_memory_mb": megabytes, "check_every_steps": 0}
    parts.train(tmp_path, model, bitwise=True, callbacks=[note], **flags)
    assert {tuple(x) for x in by_step if x} == {(True,) * encodings}


class Normed(parts.Towers):
    def __init__(self):
        super().__init__()
        self.norm, self.seen = nn.BatchNorm1d(6, momentum=0.25), []

    def forward(self, x, y, is_rare):
        self.seen.append(y)
        return super().forward(x, self.norm(y), is_rare)


def test_running_statistics_move_once_a_step_by_the_mean_of_the_micro_batches(tmp_path):
    run = parts.train(tmp_path, model := Normed(), bitwise=True, steps=1, check_every_steps=0)
    found, pieces = read_weights(run.checkpoint), model.seen[-3:]
    assert [len(x) for x in pieces] == [4, 4, 2] and found["norm.num_batches_tracked"] == 1
    variance = sum(len(x) * x.var(0) for x in pieces) / 10
    torch.testing.assert_close(found["norm.running_mean"], torch.cat(pieces).mean(0) / 4)
    torch.testing.assert_close(found["norm.running_var"], 0.75 + variance / 4)


class Putting(parts.Towers):
    def forward(self, *inputs):
        a, b = super().forward(*inputs)
        return a.clone().put_(torch.tensor([0]), a.new_ones(1)), b


class Jittering(parts.Towers):
    """By less than the usual trials of a module notice."""

    calls = 0

    def forward(self, *inputs):
        self.calls += 1
        a, b = super().forward(*inputs)
        return a + 1e-9 * self.calls, b


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model": Putting()}, "torch has none for put_ on this device"),
        ({"model": Jittering()}, "two trials differ in the feature a"),
        ({"fp16_allreduce": True}, "--fp16-allreduce rounds"),
        ({"torchcompile": True}, "--torchcompile chooses kernels"),
        ({"loss_options": ["aggregate=false"]}, "aggregate=False"),
        ({"batch_size": "auto"}, "because the run has --bitwise"),
        ({"bitwise": False, "check_every_steps": 3}, "does nothing with a run that does not have"),
    ],
)
def test_what_cannot_be_repeated_is_refused_at_the_start(tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        parts.train(tmp_path, **{"bitwise": True} | flags)
    assert not (tmp_path / "run").exists() and not torch.are_deterministic_algorithms_enabled()


def test_a_gradient_that_is_not_finite_never_becomes_an_integer(tmp_path):
    model, steps = parts.Towers(), []
    model.b.bias.register_hook(lambda x: x * torch.nan if len(steps) == 2 else x)
    with pytest.raises(JobStop, match=r"at step 3 the loss is [\d.]+ and the gradient norm nan"):
        parts.train(tmp_path, model, bitwise=True, callbacks=[steps.append])
    assert all(x.isfinite().all() for x in read_weights(last_checkpoint(tmp_path / "run")).values())


def test_a_passing_nan_changes_no_bit(tmp_path, caplog):
    model, pending = parts.Towers(), []
    model.b.bias.register_hook(lambda x: x * pending.pop() if pending else x)

    def strike(record):
        pending.extend([torch.nan] * (record["step"] == 2))

    with caplog.at_level("WARNING", "hvdclip"):
        run = parts.train(tmp_path, model, bitwise=True, callbacks=[strike])
    assert "step 3 was not finite at first" in caplog.text
    assert_same_bits(run.path, parts.train(tmp_path, bitwise=True, name="clean").path)


def test_a_lone_worker_checks_itself_and_tells_data_from_arithmetic(tmp_path):
    reads = []

    class Flaky(parts.Pairs):
        """After the fourth step, a sample can be read only once."""

        def __getitem__(self, index):
            if reads and index in reads[-1]:
                return None
            for seen in reads:
                seen.add(index)
            return super().__getitem__(index)

    def arm(record):
        reads.extend([set()] * (record["step"] == 4))

    flags = {"workers": 0, "check_every_steps": 9, "callbacks": [arm], "steps": 10}
    with pytest.raises(JobStop, match=r"at step 9, rank 0 .* found different samples usable"):
        parts.train(tmp_path, None, Flaky(400), bitwise=True, **flags)


def test_other_arithmetic_is_refused_unless_it_is_an_amendment(tmp_path, monkeypatch):
    def train(**flags):
        return parts.train(tmp_path, bitwise=True, **flags).path

    def recorded():
        return json.loads((folder / "run.json").read_text())

    before = torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        monkeypatch.delenv("OMP_NUM_THREADS")
        folder = train(stop_at_step=2)
        assert recorded()["arithmetic"]["threads"] == 1, "whatever the worker's share of the cores"
        monkeypatch.setenv("OMP_NUM_THREADS", "2")
        with pytest.raises(UserError, match="threads was 1, and is 2 now"):
            train()
        train(amend=True, stop_at_step=4)
    finally:
        torch.set_num_threads(before)
    changes = {"arithmetic": {"old": "threads 1", "new": "threads 2"}}
    assert records(folder, "events", "amended")[0]["changes"] == changes
    monkeypatch.delenv("OMP_NUM_THREADS")
    train(stop_at_step=6)
    identity = recorded()
    identity["arithmetic"] |= {"torch": "1.0", "device": "abacus"}
    (folder / "run.json").write_text(json.dumps(identity))
    with pytest.raises(UserError, match=r"device was abacus, and is .+; torch was 1\.0, and is"):
        train()
