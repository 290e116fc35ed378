"""Memory sets itself: halving after an error, `--batch-size auto`, and the bound on prefetching."""

import json
import math
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hvdclip
from hvdclip.data.sampler import Sampler
from hvdclip.errors import UserError
from hvdclip.training.auto_batch_size import largest_that_fits
from hvdclip.training.loss_scaler import LossScaler
from hvdclip.training.objectives.pairs import PairObjective
from hvdclip.training.step import TrainStep
from hvdclip.training.train_data import Collator
from tests.api import parts
from tests.datasets import write_model
from tests.faults import Faults, fault
from tests.faults.actions import run_out_of_memory
from tests.jobs import HVDCLIP, elastic_horovodrun, horovodrun, run
from tests.runs import assert_same_run, records
from tests.training.test_step import RESNET

SHORT = "--steps", 4, "--warmup", 1


def small_device(monkeypatch, most):
    """Returns the sizes of the micro-batches that have been encoded in training mode."""
    encode, sizes = PairObjective.encode, []

    def within_memory(self, batch):
        if (rows := len(batch["a"]["pixels"])) > most and self.network.training:
            raise torch.OutOfMemoryError
        sizes.extend([rows] * self.network.training)
        return encode(self, batch)

    monkeypatch.setattr(PairObjective, "encode", within_memory)
    return sizes


def test_one_worker_runs_out_in_each_pass(training, tmp_path):
    """The last backward pass has sent some gradients by then, and an earlier one none."""
    plan = [
        fault("backward", "run_out_of_memory", rank=1, step=3),
        fault(
            "hvdclip.training.gradient_cache:GradientCache._backward",
            "run_out_of_memory",
            rank=1,
            step=9,
            call=2,
        ),
        fault("encode", "run_out_of_memory", rank=0, step=14),
    ]
    folder, faults = tmp_path / "run", Faults(tmp_path / "faults", *plan)
    output = run(*horovodrun(2), *HVDCLIP, *training.words(folder), env=faults.env)
    assert not faults.unfired()
    assert_same_run(folder, training.reference())
    assert output.count("of 25, so this worker redoes the step with 13") == 2
    assert output.count("of 13, so this worker redoes the step with 7") == 1
    events = records(folder, "events", "out_of_memory")
    assert [(x["step"], x["rank"], x["batch_size"]) for x in events] == [
        (2, 1, 13),
        (8, 1, 7),
        (13, 0, 13),
    ]
    assert len(records(folder, "events", "workers")) == 1, "no reset is needed"


def test_one_worker_runs_out_among_the_collectives_of_the_loss(training, tmp_path):
    folder = tmp_path / "run"
    faults = Faults(tmp_path / "faults", fault("loss", "run_out_of_memory", rank=1, step=2))
    run(*elastic_horovodrun(2), *HVDCLIP, *training.words(folder, *SHORT), env=faults.env)
    assert not faults.unfired()
    assert_same_run(folder, training.reference("fp64", *SHORT))
    assert {x["world_size"] for x in records(folder)} == {2}


def test_a_small_device_halves_until_it_fits(training, tmp_path, monkeypatch):
    reference, sizes = training.reference("fp64", *SHORT), small_device(monkeypatch, 20)
    assert_same_run(training.here(tmp_path / "run", *SHORT), reference)
    assert set(sizes) == {13, 11}


@pytest.mark.parametrize(
    ("vision", "flags", "most", "message"),
    [
        ({}, ["--fixed-micro-batches"], 20, "has --fixed-micro-batches.*--batch-size 25 --global"),
        (RESNET, [], 20, "has batch norm.*--batch-size 25 --global-batch-size 50"),
        (RESNET, ["--batch-size", "auto"], 20, "has batch norm. Give a number"),
        ({}, [], 0, "even with one sample"),
    ],
)
def test_where_halving_cannot_help(training, tmp_path, monkeypatch, vision, flags, most, message):
    small_device(monkeypatch, most)
    with pytest.raises(UserError, match=message):
        training.here(tmp_path / "run", "--model", write_model(tmp_path / "model", vision), *flags)


def test_auto_finds_the_largest_size_and_a_resume_looks_again(
    training, tmp_path, monkeypatch, caplog
):
    reference, folder = training.reference("fp64", *SHORT), tmp_path / "run"
    with monkeypatch.context() as patch, caplog.at_level("INFO", "hvdclip"):
        sizes = small_device(patch, 21)
        training.here(folder, *SHORT, "--batch-size", "auto", "--stop-at-step", 2)
    assert "up to 21." in caplog.text and "ran out" not in caplog.text
    assert set(sizes[-5:]) == {21, 8}
    sizes = small_device(monkeypatch, 100)
    assert hvdclip.train(resume=folder).step == 4
    assert sizes[-2:] == [50, 50]
    assert_same_run(folder, reference)


def test_auto_warns_that_dropout_then_depends_on_memory(tmp_path, caplog):
    model = parts.Towers()
    model.a.append(torch.nn.Dropout())
    parts.train(tmp_path, model, batch_size="auto", steps=1)
    assert "the draws depend on the free memory" in caplog.text


def test_auto_needs_a_global_batch_size(training, tmp_path):
    flags = {"model": training.model, "train_data": training.data, "steps": 1, "logs": tmp_path}
    with pytest.raises(UserError, match="needs --global-batch-size"):
        hvdclip.train(batch_size="auto", **flags)


@given(st.integers(1, 5000), st.integers(1, 5000), st.floats(0, 0.5), st.booleans())
def test_the_search_comes_close_and_never_overshoots_a_host(most, limit, fixed, raises):
    def share_of_memory(size):
        if raises:
            return None if size > limit else 0.0
        assert size <= max(limit, 4), "a host would kill the process"
        return fixed + (1 - fixed) * size / limit

    best = min(most, limit)
    assert 0.85 * best - 2 <= largest_that_fits(share_of_memory, most) <= best


class Large(parts.Pairs):
    """Items of 100 kB."""

    def __getitem__(self, index):
        return *super().__getitem__(index)[:2], torch.zeros(12_500, dtype=torch.float64)


class Ignoring(parts.Towers):
    def forward(self, x, y, ballast):
        return super().forward(x, y, x[:, 0] > 0)


def train_large(logs, data=Large, **flags):
    flags = {"global_batch_size": 200, "batch_size": 4, "steps": 3, "workers": 0} | flags
    return parts.train(logs, model=Ignoring(), train_data=data(400), **flags).path


def test_a_share_beyond_the_budget_is_loaded_twice_and_gives_the_same_run(tmp_path, monkeypatch):
    submit, alive, peaks = Collator.submit, weakref.WeakValueDictionary(), []

    def counted(self, ids, **key):
        ready = submit(self, ids, **key)
        for ballast in ready.result().batch.get("inputs", ())[2:]:
            alive[id(ballast)] = ballast
        peaks.append(sum(x.nbytes for x in alive.values()))
        return ready

    monkeypatch.setattr(Collator, "submit", counted)
    roomy = train_large(tmp_path / "roomy")
    assert len(peaks) == 150 and max(peaks) > 40e6
    peaks.clear()
    assert_same_run(train_large(tmp_path / "tight", prefetch_mb=4), roomy)
    assert 250 < len(peaks) < 300 and max(peaks) <= (4 << 20) + 5 * 400_000
    train_large(tmp_path / "bad", BadStart, prefetch_mb=4, max_bad_fraction=1)
    assert max(peaks) <= (4 << 20) + 5 * 400_000


class BadStart(Large):
    """The first micro-batch has no usable sample, and so tells nothing of their size."""

    def __getitem__(self, index):
        if index in Sampler(self, seed=0, batch_size=200).batch(0, 0)[:4]:
            raise hvdclip.BadSample("a planned defect")
        return super().__getitem__(index)


class Drifting(Large):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        x, y, _ = super().__getitem__(index)
        return x, y, self.form((self.reads > 400) * self.reads)


@pytest.mark.parametrize("form", [int, str])
def test_data_that_changes_between_two_loads_stops_the_run(tmp_path, monkeypatch, form):
    monkeypatch.setattr(Drifting, "form", form, raising=False)
    with pytest.raises(UserError, match="read twice in one step"):
        train_large(tmp_path, Drifting, prefetch_mb=0)


def test_running_out_in_the_optimiser_gives_a_message(tmp_path, monkeypatch):
    monkeypatch.setattr(TrainStep, "_update", lambda *_: run_out_of_memory(None))
    with pytest.raises(UserError, match="cpu ran out of memory in the loss, the optimiser"):
        parts.train(tmp_path)


def test_the_loss_scaler_follows_torchs():
    ours, theirs = LossScaler(enabled=True), torch.amp.GradScaler("cpu")
    start = json.loads(json.dumps(theirs.state_dict())) | {"_growth_tracker": 1997}
    ours.load_state_dict(start), theirs.load_state_dict(start)
    weight = torch.nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([weight])
    for factor in (1, 2, 3, 4, math.inf, 5):
        weight.grad = None
        theirs.scale(weight * factor).backward()
        theirs.unscale_(optimizer), theirs.update()
        (gradient,) = torch.autograd.grad(ours.scaled(weight * factor), weight)
        ours.unscale([gradient])
        ours.note_overflow() if factor == math.inf else ours.note_clean_step()
        assert gradient == weight.grad and ours.state_dict() == theirs.state_dict()
