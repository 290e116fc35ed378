"""`hvdclip launch -- python script.py`, on a script that makes several calls."""

import json
import signal
import sys

import pytest

from hvdclip.cli.main import main
from hvdclip.errors import UserError
from hvdclip.launcher.command import worker_arguments
from tests.faults import Faults, fault
from tests.jobs import ROOT, Job, elastic_horovodrun, horovodrun, run
from tests.launcher.test_launcher import launch

SCRIPT = "tests/launcher/three_calls.py"
RESULTS = [{"total": 4 * 66 * number} for number in (1, 2, 3)]


def words(workers, folder, variation, script=(SCRIPT,)):
    flags = "-np", workers, "--worker-logs", folder, "--heartbeat-timeout", 4
    return [*launch(*flags), "python", *script, folder, variation]


def notes(folder, what):
    path = folder / "notes"
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [details for name, *details in lines if name == what]


def exported(folder):
    return json.loads((folder / "export.json").read_text())


def test_survivors_and_replacements_catch_up(tmp_path):
    faults = Faults(tmp_path / "faults", fault("calls", rank=2, call=2))  # While it catches up.
    output = run(*words(3, tmp_path, "kills"), env=faults.env, cwd=ROOT)
    assert not faults.unfired() and (tmp_path / "killed at the end of a call").exists()
    assert output.count("was ended by SIGKILL") == 2 and "Traceback" not in output
    assert [results for _, results in notes(tmp_path, "results")] == [RESULTS] * 3
    assert exported(tmp_path) == {
        "results": RESULTS,
        "argv": [SCRIPT, str(tmp_path), "kills"],
        "path": str(ROOT / "tests/launcher"),
        "file": str(ROOT / SCRIPT),
    }
    runs = notes(tmp_path, "runs")
    first = [pid for pid, number, _ in runs if number == 1]
    assert len(first) == 3, "neither a survivor nor a replacement runs it again"
    progress = [x for pid, _, x in runs if pid == first[0]]
    assert progress == sorted(progress)
    late = {(n, begun) for pid, n, begun in notes(tmp_path, "sets up") if pid not in first}
    assert {(1, True), (3, False)} <= late and not {(1, False), (3, True)} & late


def test_the_script_runs_again_if_rank_0_dies_after_the_last_call(tmp_path):
    module = ["-m", "tests.launcher.three_calls"]
    output = run(*words(3, tmp_path, "export is killed", module), cwd=ROOT)
    assert (tmp_path / "killed in the export").exists() and "run it again" in output
    assert output.count("rank 0 was lost between two calls") == 1
    assert exported(tmp_path)["results"] == RESULTS


def test_a_script_with_a_loop_of_its_own(tmp_path):
    output = run(*words(2, tmp_path, "own loop"), cwd=ROOT)
    assert (tmp_path / "killed in the loop").exists() and "Traceback" not in output
    assert exported(tmp_path)["results"] == RESULTS


@pytest.mark.parametrize(
    ("variation", "workers", "code", "message"),
    [
        ("export raises", 2, 1, "OSError: a planned failure"),
        ("unlike calls", 2, 2, "some came to addition and others to subtraction"),
        ("exits in a call", 1, 3, "workers keep failing"),
    ],
)
def test_a_failure_ends_the_job_with_one_message(tmp_path, variation, workers, code, message):
    output = run(*words(workers, tmp_path, variation), cwd=ROOT, code=code)
    assert output.count(message) == 1 and not (tmp_path / "export.json").exists()


def test_a_stop_reaches_the_scripts_own_code(tmp_path):
    with Job(*words(2, tmp_path, "export hangs"), cwd=ROOT, timeout=100, fresh=True) as job:
        job.wait_until(lambda: notes(tmp_path, "exports"))
        job.process.send_signal(signal.SIGTERM)
        assert "Traceback" not in job.finish(143)


@pytest.mark.parametrize("controller", ["gloo", "mpi"])
def test_horovod_stays_up_between_calls_in_a_job_of_fixed_size(tmp_path, controller):
    script = [sys.executable, "-m", "tests.launcher.three_calls", tmp_path, "plain"]
    run(*horovodrun(2, controller), *script, cwd=ROOT)
    assert [results for _, results in notes(tmp_path, "results")] == [RESULTS] * 2


def test_one_workers_stop_ends_a_job_under_elastic_horovodrun(tmp_path):
    script = [sys.executable, "-m", "tests.launcher.three_calls", tmp_path, "mistake"]
    output = run(*elastic_horovodrun(2), *script, cwd=ROOT, code=1)
    assert "UserError: a planned mistake" in output and not notes(tmp_path, "results")


def test_what_can_be_launched(monkeypatch):
    monkeypatch.chdir(ROOT)
    runner = ["-m", "hvdclip.launcher.script"]
    for python in ("python", "python3", "python{}.{}".format(*sys.version_info), sys.executable):
        assert worker_arguments([python, "-u", SCRIPT, "-h"]) == ["-u", *runner, SCRIPT, "-h"]
    for command, message in {
        f"python3.2 {SCRIPT}": "is not the Python that runs hvdclip",
        f"/nowhere/python {SCRIPT}": "is not the Python that runs hvdclip",
        "python": "names nothing to run",
        "python -c pass": "cannot run Python with -c",
        "python absent.py": "no script absent.py",
        "python -m tests.absent": "no module tests.absent",
        "python -m hvdclip train": "straight after",
    }.items():
        with pytest.raises(UserError, match=message):
            main(["launch", "-np", "2", "--", *command.split()])
