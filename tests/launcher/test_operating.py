"""`hvdclip stop` and `hvdclip scale`."""

import json
import os

import pytest

from hvdclip.cli.main import main
from hvdclip.errors import UserError
from tests.faults import Faults
from tests.jobs import HVDCLIP, Job, horovodrun
from tests.launcher.test_launcher import assert_all_gone, launch
from tests.runs import assert_same_run, last_checkpoint, records, steps_done, worker_pids


def test_a_launched_job_grows_shrinks_and_stops(training, tmp_path, capsys):
    folder = tmp_path / "run"
    slow = Faults(tmp_path / "faults", step_seconds=0.8)
    with Job(*launch("-np", 2, "--min-np", 2), *training.words(folder), env=slow.env) as job:
        job.wait_until(lambda: steps_done(folder))
        first = worker_pids(folder)
        with pytest.raises(UserError, match="started with --min-np 2"):
            main(["scale", str(folder), "1"])
        for size in (4, 2):
            main(["scale", str(folder), str(size)])
            job.wait_until(lambda size=size: records(folder)[-1]["world_size"] == size)
        assert worker_pids(folder) == first
        main(["stop", str(folder)])
        assert last_checkpoint(folder).name == f"step_{steps_done(folder):08d}" != "step_00000030"
        assert job.finish(143).count("stopped by `hvdclip stop`") == 1
    assert str(last_checkpoint(folder)) in capsys.readouterr().out
    assert not records(folder, "events", "recovered") and not (folder / "requests").exists()
    assert_all_gone(folder)
    assert_same_run(training.here(folder), training.reference())


def test_other_jobs_stop_but_keep_their_size(training, tmp_path):
    folder = tmp_path / "run"
    slow = Faults(tmp_path / "faults", step_seconds=0.4)
    for start in ([], horovodrun(2)):
        before = steps_done(folder)
        with Job(*start, *HVDCLIP, *training.words(folder), env=slow.env) as job:
            job.wait_until(lambda before=before: steps_done(folder) > before)
            with pytest.raises(UserError, match="only a job that `hvdclip launch` started"):
                main(["scale", str(folder), "3"])
            main(["stop", str(folder)])
            assert job.finish(None).count("stopped by `hvdclip stop`") == 1
            assert job.process.returncode != 0
        assert last_checkpoint(folder).name == f"step_{steps_done(folder):08d}" != "step_00000030"
    assert_same_run(training.here(folder), training.reference())


def test_a_request_without_a_job_stops_no_later_one(training, tmp_path):
    folder = training.here(tmp_path / "run", "--stop-at-step", 2)
    with pytest.raises(UserError, match="no job is training"):
        main(["stop", str(folder)])
    with pytest.raises(UserError, match="is not a run folder"):
        main(["scale", str(tmp_path), "2"])
    (folder / "requests").mkdir()  # As a maker that was killed long ago has left it.
    (folder / "requests/old.request").write_text(json.dumps({"format_version": 1, "workers": None}))
    os.utime(folder / "requests/old.request", (0, 0))
    slow = Faults(tmp_path / "faults", step_seconds=0.05)
    with Job(*HVDCLIP, *training.words(folder), env=slow.env) as job:
        job.finish()
    assert not list(folder.glob("requests/*"))
