"""`--resume RUN` continues a run from its folder alone."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hvdclip
from hvdclip.errors import UserError
from tests.evaluation.labelled import command
from tests.jobs import ROOT, run
from tests.launcher.test_launcher import launch
from tests.runs import assert_same_run, last_checkpoint, records

SAMPLE = ROOT / "tests/samples/release-dddf783"


@pytest.fixture
def project(training, tmp_path, monkeypatch):
    """A working folder, and in it a run of relative paths that has stopped at step 24."""
    shutil.copytree(training.data.parent, tmp_path / "project/data")
    monkeypatch.chdir(tmp_path / "project")
    flags = "--train-data", "data/pairs.csv", "--name", "sweep/a", "--stop-at-step", 24
    training.here(Path("logs/a"), *flags)
    return tmp_path / "project"


def test_a_run_goes_on_from_any_folder_and_under_the_launcher(training, project, monkeypatch):
    folder, elsewhere = project / "logs/sweep/a", project.parent / "elsewhere"
    command("train", "--resume", "logs/sweep/a", "--stop-at-step", 25, "--batch-size", 9)
    (elsewhere / "data").mkdir(parents=True)
    (elsewhere / "data/pairs.csv").write_text("not the run's data")
    shutil.copytree(project / "data", elsewhere / "held-out")
    monkeypatch.chdir(elsewhere)
    resume = "../project/logs/sweep/a"
    done = hvdclip.train(resume=resume, stop_at_step=26, val_data="held-out/pairs.csv")
    assert (done.path.resolve(), done.step, Path.cwd()) == (folder, 26, elsewhere)
    run(*launch("-np", 2), "train", "--resume", resume)
    assert_same_run(folder, training.reference())
    assert [x["step"] for x in records(folder, "events", "resumed")] == [24, 25, 26]
    assert records(folder, "results")[-1]["step"] == 30 and list(folder.glob("workers/*/*.log"))
    assert "batch_size: 9" in (folder / "config.yaml").read_text()
    assert sorted(x.name for x in elsewhere.iterdir()) == ["data", "held-out"]


def test_mistakes_get_one_message(project, monkeypatch):
    checkpoint = "logs/sweep/a/checkpoints/step_00000024"
    for words, message in [
        (["logs"], "no run folder, nor a checkpoint"),
        ([checkpoint], "Add --name NEW to branch from it, or give --resume logs/sweep/a"),
        (["logs/sweep/a", "--seed", 1], "--seed was 0, and is 1 now. Undo that, or start"),
    ]:
        with pytest.raises(UserError, match=message):
            command("train", "--resume", *words)
    monkeypatch.chdir(project.parent)
    (project / "data").rename("moved")
    shutil.copytree("moved", "data")  # It only has the same name.
    with pytest.raises(UserError, match=f"which is not in {project}. Add --train-data"):
        command("train", "--resume", "project/logs/sweep/a")
    again = hvdclip.train(resume="project/logs/sweep/a", train_data="moved/pairs.csv")
    assert again.step == 30


def test_a_run_of_the_last_release_goes_on_from_another_folder(tmp_path, monkeypatch):
    (folder,) = (shutil.copytree(SAMPLE, tmp_path / "sample") / "begun/image").iterdir()
    start = load_file(last_checkpoint(folder) / "model.safetensors")
    monkeypatch.chdir(tmp_path)
    command("train", "--resume", folder)
    ours = load_file(last_checkpoint(folder) / "model.safetensors")
    theirs = load_file(SAMPLE / "reached/image.safetensors")
    names = [x for x in theirs if not x.endswith("bias")]
    a, b, c = (torch.cat([w[x].double().flatten() for x in names]) for w in (ours, theirs, start))
    assert (a - b).norm() < 1e-3 * (c - b).norm()
    assert json.loads((folder / "run.json").read_text())["format_version"] == 1


def test_the_launcher_reads_the_command_without_torch():
    (folder,) = (SAMPLE / "begun/text").iterdir()
    program = (
        "import sys; from hvdclip.cli import train;"
        f"config = train.read_config(['--resume', {str(folder)!r}]);"
        "print(config.schedule.epochs, 'torch' in sys.modules)"
    )
    assert run(sys.executable, "-c", program, fresh=True).split() == ["12", "False"]
