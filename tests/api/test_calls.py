"""The four functions return what their files hold, and leave the process as it was."""

import gc
import json
import logging
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

import hvdclip
from hvdclip.data.forks import pool
from hvdclip.runs import lease
from tests.api.parts import Pairs, Towers, assert_same_weights, train
from tests.evaluation import labelled
from tests.runs import records


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Nothing is frozen here, so that the count shows whether a call freezes anything."""
    gc.unfreeze()


def process_state():
    return {
        "signals": [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        "threads": set(threading.enumerate()),
        "children": psutil.Process().children(),
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "logging": list(logging.getLogger("hvdclip").handlers),
        "draws": (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        ),
        "torch threads": torch.get_num_threads(),
    }


def test_one_call_after_another(training, tmp_path):
    labelled.write_data(tmp_path)
    data = {"train_data": tmp_path / "train.csv", "test_data": tmp_path / "test.csv"}
    before = process_state()
    own = train(tmp_path, val_data=Pairs(), report_to="tensorboard", save_every_steps=2, name="own")
    run = hvdclip.train(
        model=training.model,
        train_data=data["train_data"],
        aug_cfg={"scale": (0.5, 1.0)},
        logs=tmp_path,
        steps=2,
        batch_size=8,
    )
    results = {
        "eval.json": hvdclip.evaluate(
            model=run, task="retrieval", data=data["test_data"], output=tmp_path / "eval.json"
        ),
        "probe.json": hvdclip.probe(
            model=run, seeds=(0, 1), output=tmp_path / "probe.json", **data
        ),
        "f/embedding.json": hvdclip.embed(model=run, data=data["test_data"], output=tmp_path / "f"),
    }
    assert process_state() == before
    assert (own.step, run.step) == (9, 2) and results["eval.json"]["samples"] == 53
    for name, result in results.items():
        assert result == json.loads((tmp_path / name).read_text()), name


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_and_the_next_call_goes_on(tmp_path, number, raised):
    def interrupt(record):
        if record["step"] == 3:
            os.kill(os.getpid(), number)

    model, unbroken, before = Towers(), Towers(), process_state()
    with pytest.raises(raised):
        train(tmp_path, model, callbacks=[interrupt])
    assert process_state() == before
    train(tmp_path, model)
    assert [x["step"] for x in records(tmp_path / "run", "events", "resumed")] == [3]
    train(tmp_path, unbroken, name="unbroken")
    assert_same_weights(model, unbroken)


def test_a_call_that_fails_leaves_nothing_either(tmp_path):
    before = process_state()
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, callbacks=[lambda record: 1 / (record["step"] - 5)])
    assert process_state() == before and not lease.is_held(tmp_path / "run")
    assert train(tmp_path).step == 9


def test_off_the_main_thread_and_without_gradients(tmp_path):
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(torch.no_grad()(train), tmp_path).result().step == 9


def test_a_loader_that_hangs_in_its_fork_is_done_without(tmp_path, monkeypatch, caplog):
    model, expected, before = Towers(), Towers(), psutil.Process().children()
    train(tmp_path, expected, name="forked")
    monkeypatch.setattr(pool, "_START_SECONDS", 0.2)
    monkeypatch.setattr(pool, "serve", lambda *_: threading.Event().wait())
    train(tmp_path, model, workers=2)
    assert "hung as it was forked" in caplog.text and psutil.Process().children() == before
    assert_same_weights(model, expected)


@pytest.mark.parametrize(("flags", "loaders"), [({}, 1), ({"workers": 3}, 3)])
def test_a_users_dataset_gets_several_loaders_only_on_request(
    tmp_path, monkeypatch, flags, loaders
):
    class Noting(Pairs):
        def __getitem__(self, index):
            (tmp_path / f"{os.getpid()}.reader").touch()
            return super().__getitem__(index)

    monkeypatch.setenv("HVDCLIP_CORES", "16")
    train(tmp_path, train_data=Noting(), steps=2, **flags)
    assert len(list(tmp_path.glob("*.reader"))) == loaders
