"""The manual's script, and one of several calls, alone and as elastic jobs."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file

from hvdclip.runs.checkpoints import read_state
from tests.faults import Faults, fault
from tests.jobs import HVDCLIP, ROOT, horovodrun, require, run
from tests.launcher.test_launcher import launch
from tests.runs import assert_same_run, last_checkpoint, records
from tests.test_docs import blocks

SCRIPT = blocks(ROOT / "docs/own-model.md", "python")[0]
TWO_RUNS = ["-m", "tests.api.two_runs"]


def with_script(folder, text=SCRIPT):
    folder.mkdir(exist_ok=True)
    (folder / "script.py").write_text(text)
    return folder


def test_the_manuals_script_ends_on_the_same_weights_through_kills(tmp_path):
    assert len(SCRIPT.splitlines()) < 40
    alone, job = with_script(tmp_path / "alone"), with_script(tmp_path / "job")
    run(sys.executable, "script.py", cwd=alone)
    faults = Faults(
        tmp_path / "faults",
        fault("encode", rank=1, step=5),
        fault("synchronize", rank=0, step=20),
        fault("shared work", rank=2, step=46),  # In a validation.
        fault("update", rank=0, step=70),
        full_size=3,
        full_until=72,
    )
    output = run(*launch("-np", 3), "python", "script.py", cwd=job, env=faults.env)
    assert not faults.unfired() and "Traceback" not in output
    ours, theirs = job / "logs/views", alone / "logs/views"
    assert_same_run(ours, theirs)
    weights = [load_file(last_checkpoint(x) / "model.safetensors") for x in (ours, theirs)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-9)
    assert len(records(ours, "events", "recovered")) == 4

    results, expected = ([x["metrics"] for x in records(y, "results")] for y in (ours, theirs))
    assert results == [pytest.approx(x) for x in expected] and results[-1]["a_to_b_R@10"] > 0.7
    updates = {
        int(x["step"]) for x in read_state(last_checkpoint(ours))["optimizer"]["state"].values()
    }
    assert len(updates) == 2 and 5 < min(updates) < max(updates) == 115, (
        "some batches reach a layer"
    )


def test_the_manuals_script_passes_the_drill_even_without_its_seed(tmp_path):
    require("horovod")
    unseeded = SCRIPT.replace("torch.manual_seed(0)", "") + "open('exported', 'w')\n"
    words = ["drill", "-np", 3, "--output", "drill", "--", "python", "script.py"]
    assert "The promise holds" in run(*HVDCLIP, *words, cwd=with_script(tmp_path, unseeded))
    verdict = json.loads((tmp_path / "drill/drill.json").read_text())
    assert [x["fired"] for x in verdict["faults"]] == [True] * 5
    assert verdict["weight_distance"] < 1e-9
    assert {x.name for x in tmp_path.iterdir()} == {"script.py", "drill"}


def test_a_replacement_catches_up_with_a_later_run(tmp_path):
    alone, job, fixed = (with_script(tmp_path / x) for x in ("alone", "job", "fixed"))
    run(sys.executable, *TWO_RUNS, alone, "plain")
    run(*horovodrun(2), sys.executable, *TWO_RUNS, fixed, "plain")
    faults = Faults(tmp_path / "faults", fault("loss", rank=0, step=15), full_size=2, full_until=25)
    run(*launch("-np", 2), "python", *TWO_RUNS, job, "plain", env=faults.env, cwd=ROOT)
    assert not faults.unfired() and records(job / "second")[-1]["world_size"] == 2
    (expected,) = map(load_file, alone.glob("*.safetensors"))
    for folder in (job, fixed):
        for name in ("first", "second", "third", "fourth"):
            assert_same_run(folder / name, alone / name)
        found = list(map(load_file, folder.glob("*.safetensors")))
        torch.testing.assert_close(found, [expected] * 2, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("variation", "message"),
    [
        ("hidden tensor", "different features on different workers"),
        ("other data", "is another"),
        ("annealed", "on another, for the same batch"),
    ],
)
def test_workers_that_built_other_things_are_refused(tmp_path, variation, message):
    output = run(*launch("-np", 2), "python", *TWO_RUNS, tmp_path, variation, cwd=ROOT, code=2)
    assert output.count(message) == 1 and "Traceback" not in output
    assert not records(tmp_path / "first")
