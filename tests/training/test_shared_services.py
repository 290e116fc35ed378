"""Trackers that fail or hang, and a file server that remembers what was absent."""

import errno
import os
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

from hvdclip.runs import background_tracker, lease, trackers
from hvdclip.runs.records import Journal
from tests.runs import records


@pytest.fixture
def wandb(monkeypatch):
    service = mock.Mock(__spec__=mock.Mock())
    monkeypatch.setitem(sys.modules, "wandb", service)
    return service


def logged(wandb):
    return [call.args[0]["step"] for call in wandb.init.return_value.log.call_args_list]


def test_broken_and_hanging_trackers_do_not_hold_training_up(
    training, tmp_path, wandb, monkeypatch, caplog
):
    folder, answer = tmp_path / "run", threading.Event()
    wandb.init.side_effect = lambda **_: answer.wait() and mock.DEFAULT
    monkeypatch.setattr(background_tracker, "_CLOSE_SECONDS", 0.1)
    monkeypatch.setattr(trackers.TensorBoardTracker, "add", mock.Mock(side_effect=PermissionError))
    try:
        training.here(folder, "--report-to", "both", "--stop-at-step", 3)
        assert len(records(folder)) == 3 and wandb.init.called and not logged(wandb)
    finally:
        answer.set()
    assert caplog.text.count("TensorBoard failed") == 1 and "may lack some steps" in caplog.text


def test_wandb_is_tried_again_and_outlives_a_regroup(tmp_path, wandb, monkeypatch, caplog):
    monkeypatch.setattr(background_tracker, "RETRY_SECONDS", 0)
    failures, connected = [ConnectionError("refused")] * 2, threading.Event()

    def init(**_):
        if failures:
            raise failures.pop()
        connected.set()
        return mock.DEFAULT

    wandb.init.side_effect = init
    mirror, journal = trackers.Trackers(tmp_path, "wandb"), Journal()
    for step in (1, 2, 3):
        mirror.begin("id", step, journal, ())
        journal.add("results", {"step": step, "time": 0, "metrics": {"loss": 1.0}})
        mirror.add(journal.entries[-1:])
    assert connected.wait(30)
    mirror.close(wait=True)
    assert logged(wandb) == [1, 2, 3] and wandb.init.call_count == 3
    assert wandb.init.return_value.finish.call_count == caplog.text.count("refused") == 1


def test_the_lease_is_seen_where_the_run_folder_was_absent_a_moment_ago(tmp_path, monkeypatch):
    (run := tmp_path / "logs/run").mkdir(parents=True)
    generation, absent = lease.take(run, "job", []), {run.parent, run}

    def through_the_cache(function):
        def call(path, *more, **options):
            if any(Path(path).is_relative_to(x) for x in absent):
                raise FileNotFoundError(errno.ENOENT, path)
            if function.__name__ == "scandir":
                absent.difference_update([x for x in absent if x.parent == Path(path)])
            return function(path, *more, **options)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(lease, "_LAPSE_SECONDS", 1)
        for function in (os.stat, os.scandir):
            patch.setattr(os, function.__name__, through_the_cache(function))
        assert not run.exists()
        assert lease.Lease(run, "job", generation, renews=False).is_visible()
        assert not lease.Lease(run, "job", generation + 1, renews=False).is_visible()
