"""`hvdclip status` on a run that is going on, and on a folder of runs."""

import json
import os
import pty
import shutil
import signal
import subprocess

import pytest

from hvdclip.errors import UserError
from hvdclip.runs import layout, lease, tail
from hvdclip.runs.status import StatusReader
from tests.evaluation.labelled import command
from tests.jobs import HVDCLIP, Job, job_environment
from tests.test_report import Page

SLOW = {"rank": 1, "host": "n2", "pid": 123, "speed": 0.26, "rows": 104}


def add(folder, kind, **record):
    with (folder / f"{kind}.jsonl").open("a") as file:
        file.write(json.dumps({"time": 1.0, **record}) + "\n")


def copy_of(training, folder):
    return shutil.copytree(training.reference(), folder, ignore=shutil.ignore_patterns("*.safe*"))


@pytest.fixture
def running(training, tmp_path):
    """A run at step 30 of 31, whose lease this process holds."""
    folder = copy_of(training, tmp_path / "run")
    identity = layout.read_identity(folder) | {"steps": 31}
    (folder / "run.json").write_text(json.dumps(identity))
    generation = lease.take(folder, "job", [lease.describe_this_process()])
    return folder, lease.Lease(folder, "job", generation, renews=False)


def test_a_folder_of_runs_has_a_row_for_each(training, tmp_path, capsys):
    for name in ("a", "a/inner", "sweep/b", "no-identity", "odd-records"):
        copy_of(training, tmp_path / name)
    (tmp_path / "no-identity/run.json").unlink()
    add(tmp_path / "odd-records", "metrics", step=31)
    (tmp_path / "sweep/loop").symlink_to(tmp_path)
    command("status", tmp_path, "--json")
    states = {x["name"]: x["state"] for x in json.loads(capsys.readouterr().out)["runs"]}
    damaged = dict.fromkeys(["no-identity", "odd-records"], "unreadable")
    assert states == dict.fromkeys(["a", "a/inner", "sweep/b"], "finished") | damaged
    command("status", tmp_path, "--watch")
    rows = [x.split()[:3] for x in capsys.readouterr().out.splitlines()]
    assert len(rows) == 6 and ["sweep/b", "finished", "30/30"] in rows
    with pytest.raises(UserError, match="holds none"):
        command("status", tmp_path / "a/checkpoints")


def test_slow_workers_are_shown_until_they_recover_or_regroup(training, tmp_path, capsys):
    folder = copy_of(training, tmp_path / "run")
    other = SLOW | {"rank": 2, "host": "n3"}
    for step, event, workers, expected in [
        (3, "slow_workers", [SLOW], [SLOW]),
        (5, "slow_workers", [SLOW, other], [SLOW, other]),
        (8, "slow_workers", [other], [other]),
        (11, "workers", [SLOW, other], []),
        (20, "slow_workers", [SLOW], [SLOW]),
    ]:
        add(folder, "events", event=event, step=step, workers=workers)
        assert StatusReader(folder).read()["slow_workers"] == expected
    add(folder, "events", event="of a later release", step=30)
    command("status", folder)
    assert "rank 1 on n2 (pid 123) runs at 26%" in capsys.readouterr().out
    command("report", folder)
    text = Page(folder / "report.html").text
    assert all(x in text for x in ("n211233826%104", "n3212351126%104", "n2112320the last"))


def test_each_event_is_read_once_unless_the_file_is_cut(running, monkeypatch):
    folder, parsed = running[0], []
    reader, events = StatusReader(folder), folder / "events.jsonl"
    before = events.read_text()
    reader.read()
    monkeypatch.setattr(tail, "parse_record", lambda x: parsed.append(x) or layout.parse_record(x))
    line = json.dumps({"event": "bad_sample", "step": 30}) + "\n"
    for written, count in [(line[:9], 0), (line, 1), (line * 2, 2)]:
        events.write_text(before + written)
        assert reader.read()["bad_samples"] == len(parsed) == count
    events.write_text(before + line.replace("bad_sample", "recovered") * 3)
    assert [reader.read()[x] for x in ("bad_samples", "recoveries")] == [0, 3]


@pytest.mark.parametrize("as_json", [False, True])
def test_watching_ends_with_the_job(running, as_json):
    folder, held = running
    words = "status", folder, "--watch", "--interval", 0.05, *["--json"] * as_json
    with Job(*HVDCLIP, *words, fresh=True, timeout=30) as job:
        job.wait_until(lambda: "running" in job.output)
        add(folder, "events", event="slow_workers", step=30, workers=[SLOW])
        job.wait_until(lambda: "n2" in job.output)
        held.release()
        lines = job.finish().splitlines()
    if as_json:
        assert [json.loads(x)["state"] for x in lines] == ["running", "running", "stopped"]
    else:
        assert sum("(running)" in x for x in lines) == 2 and "\x1b" not in job.output


def test_a_terminal_is_redrawn_until_ctrl_c(running):
    ours, theirs = pty.openpty()
    words = [*HVDCLIP, "status", str(running[0]), "--watch", "--interval", "0.05"]
    env = job_environment({"TERM": "xterm"}, fresh=True)
    with subprocess.Popen(words, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        shown = b""
        while shown.count(b"step 30 of 31") < 3:
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == 130 and b"\x1b[2K" in shown
    os.close(ours)
