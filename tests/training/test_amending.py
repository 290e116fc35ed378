"""`--amend` changes a run on purpose, once, and in the same way whatever fails."""

import json
import math
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

import hvdclip
from hvdclip.data.sampler import Sampler
from hvdclip.errors import UserError
from hvdclip.training.batch_stats import _digest
from tests.datasets import write_pairs
from tests.evaluation.labelled import command
from tests.faults import Faults, fault
from tests.jobs import ROOT, run
from tests.launcher.test_launcher import launch
from tests.runs import assert_same_run, last_checkpoint, records
from tests.test_report import Page

# 230 samples make 4 steps an epoch, so step 6 is in the middle of the second.
BEGUN = "--steps", 10, "--warmup", 2, "--save-every-steps", 3, "--keep-checkpoints", 0


def cosine(step, peak, warmup, total):
    if step < warmup:
        return peak * step / warmup
    return peak * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2


def amendments(folder):
    return [(x["step"], x["changes"]) for x in records(folder, "events", "amended")]


def change(old, new):
    return {"old": old, "new": new}


def damage_after(folder, step):
    for checkpoint in folder.glob("checkpoints/step_????????"):
        if int(checkpoint.name[5:]) > step:
            (checkpoint / "state.safetensors").write_bytes(b"")


@pytest.fixture(scope="module")
def begun(training, tmp_path_factory):
    return training.here(tmp_path_factory.mktemp("begun") / "run", *BEGUN, "--stop-at-step", 6)


@pytest.fixture
def folder(begun, tmp_path):
    return shutil.copytree(begun, tmp_path / "run")


@pytest.fixture(scope="module")
def new_data(tmp_path_factory):
    """It has 3 steps an epoch."""
    return write_pairs(tmp_path_factory.mktemp("new"), 160)


@pytest.fixture(scope="module")
def flags(new_data):
    return "--amend", "--lr", 1e-3, "--epochs", 5, "--train-data", new_data


@pytest.fixture(scope="module")
def amended(begun, flags, tmp_path_factory):
    """Without any fault."""
    folder = shutil.copytree(begun, tmp_path_factory.mktemp("amended") / "run")
    command("train", "--resume", folder, *flags, "--save-frequency", 2)
    return folder


def test_new_data_begins_an_epoch_on_the_new_schedule(training, amended, new_data):
    steps = records(amended)
    expected = [cosine(x, 5e-4, 2, 10) if x < 6 else cosine(x, 1e-3, 2, 15) for x in range(15)]
    assert [x["lr"] for x in steps] == pytest.approx(expected)
    assert [x["epoch"] for x in steps] == [0] * 4 + [1] * 2 + [2] * 3 + [3] * 3 + [4] * 3
    sampler = Sampler(range(160), seed=0, batch_size=50)
    batches = [sampler.batch(epoch, x) for epoch in (2, 3, 4) for x in range(3)]
    digests = [_digest(x.tolist()) % 2**64 for x in batches]
    assert [int(x["batch_digest"], 16) for x in steps[6:]] == digests
    changes = {"lr": change(5e-4, 1e-3), "epochs": change(None, 5), "steps": change(10, 15)}
    changes |= {"train_data": change(str(training.data), str(new_data))}
    assert amendments(amended) == [(6, changes | {"samples": change(230, 160)})]
    (event,) = records(amended, "events", "amended")
    assert (event["lr_before"], event["lr_after"]) == pytest.approx((2.5e-4, expected[6]))
    for path in (amended / "run.json", last_checkpoint(amended) / "state.json"):
        assert json.loads(path.read_text())["format_version"] == 2


def test_the_status_the_report_and_the_card_tell_of_it(amended, tmp_path, capsys):
    command("status", amended)
    assert "after step 6: --lr from 0.0005 to 0.001" in capsys.readouterr().out
    command("report", amended, "--output", tmp_path / "report.html")
    assert "--steps from 10 to 15" in Page(tmp_path / "report.html").text
    command("export", amended, "--output", tmp_path / "export")
    card = (tmp_path / "export/README.md").read_text()
    assert "amended after step 6: `--lr from 0.0005 to 0.001" in card
    assert str(amended.parents[1]) not in card


def test_faults_and_a_joiner_before_the_first_checkpoint(folder, flags, amended, tmp_path):
    faults = Faults(  # Rank 0 dies between run.json and the event.
        tmp_path / "faults",
        fault("hvdclip.training.resume.opening:_announce_amendments", rank=0),
        full_size=2,
        full_until=9,
    )
    words = "train", "--resume", folder, *flags, "--save-every-steps", 0
    output = run(*launch("-np", 2), *words, env=faults.env)
    assert not faults.unfired() and "The next learning rate was 0.00025, and is" in output
    assert records(folder)[-1]["world_size"] == 2
    assert_same_run(folder, amended)
    assert amendments(folder) == amendments(amended)


def test_a_joiner_passes_through_a_call_that_its_script_has_amended(
    folder, flags, amended, tmp_path
):
    faults = Faults(
        tmp_path / "faults", fault("update", rank=0, step=8), full_size=2, full_until=10
    )
    first = {"config": str(shutil.copy(folder / "config.yaml", tmp_path)), "logs": str(tmp_path)}
    second = {"amend": True, "lr": 1e-3, "epochs": 5, "train_data": str(flags[-1])}
    (tmp_path / "script.py").write_text(
        f"import hvdclip\nhvdclip.train(**{first})\n"
        f"hvdclip.train(**{first | second}, stop_at_step=15, save_every_steps=0)"
    )
    output = run(*launch("-np", 2), sys.executable, tmp_path / "script.py", env=faults.env)
    assert not faults.unfired() and "cannot join" not in output
    assert records(folder)[-1]["world_size"] == 2
    assert_same_run(folder, amended)
    assert amendments(folder) == amendments(amended)


def test_a_fallback_takes_the_earlier_steps_with_the_earlier_settings(folder, flags, amended):
    command("train", "--resume", folder, *flags, "--stop-at-step", 8)
    damage_after(folder, 3)
    command("train", "--resume", folder, *flags, "--stop-at-step", 5)
    command("train", "--resume", folder)
    assert [x["step"] for x in records(folder, "events", "resumed")] == [6, 3, 5]
    assert_same_run(folder, amended)
    assert amendments(folder) == amendments(amended)


def test_a_fallback_refuses_earlier_data_that_has_changed(training, tmp_path):
    data = write_pairs(tmp_path / "data", 110)
    folder = training.here(tmp_path / "run", *BEGUN, "--train-data", data, "--stop-at-step", 4)
    write_pairs(tmp_path / "data", 120)
    command("train", "--resume", folder, "--amend", "--stop-at-step", 5)
    damage_after(folder, 3)
    with pytest.raises(UserError, match="fallen back to step 3, before its amendment at step 4"):
        command("train", "--resume", folder, "--amend", "--steps", 20)
    with pytest.raises(UserError, match=r"need the earlier data, .* but it has changed"):
        command("train", "--resume", folder)


def test_a_repeated_command_does_not_take_changed_data_for_an_amendment(training, tmp_path):
    data = write_pairs(tmp_path / "data", 110)
    folder = training.here(tmp_path / "run", *BEGUN, "--train-data", data, "--stop-at-step", 2)
    before = (folder / "config.yaml").read_text()
    words = "train", "--resume", folder, "--amend", "--lr", 1e-3, "--stop-at-step", 3
    command(*words)
    (folder / "config.yaml").write_text(before)  # As a job that died before rewriting it leaves it.
    command("train", "--resume", folder, "--stop-at-step", 4)
    write_pairs(tmp_path / "data", 120)
    with pytest.raises(UserError, match=r"data has changed.*made its amendment already"):
        command(*words)
    command(*words, "--train-data", data)
    assert [list(changes) for _, changes in amendments(folder)] == [
        ["lr"],
        ["train_data", "samples"],
    ]


def test_branches_of_and_with_amendments(begun, flags, amended, tmp_path):
    def branch(name, origin, *more):
        command("train", "--resume", origin, "--logs", tmp_path, "--name", name, *more)
        return tmp_path / name

    def losses(folder):
        return {x["step"]: x["loss"] for x in records(folder)}

    later = branch("later", amended / "checkpoints/step_00000012")
    assert losses(later) == {k: x for k, x in losses(amended).items() if k > 12}
    assert not amendments(later)
    earlier = branch("earlier", amended / "checkpoints/step_00000003", "--stop-at-step", 6)
    assert losses(earlier) == {k: x for k, x in losses(begun).items() if k > 3}

    branch("changed", earlier, *flags, "--stop-at-step", 8)
    damage_after(tmp_path / "changed", 0)
    command("train", "--resume", earlier, "--stop-at-step", 7)
    changed = branch("changed", earlier, *flags)
    assert losses(changed) == {k: x for k, x in losses(amended).items() if k > 6}
    assert amendments(changed) == amendments(amended)


def test_a_finished_run_grows_without_a_second_warmup(training, tmp_path):
    flags = "--warmup", 0.5, "--global-batch-size", 4
    folder = training.here(tmp_path / "run", *flags, "--steps", 4)
    with pytest.raises(UserError, match=r"no step to apply to.*Raise --steps"):
        training.here(folder, *flags, "--steps", 4, "--lr", 1e-3, "--amend")
    for stop in (5, 12):
        training.here(folder, *flags, "--steps", 12, "--amend", "--stop-at-step", stop)
    expected = [cosine(x, 5e-4, 2, 4 if x < 4 else 12) for x in range(12)]
    assert [x["lr"] for x in records(folder)] == pytest.approx(expected)
    assert amendments(folder) == [(4, {"steps": change(4, 12)})]
    assert [x["step"] for x in records(folder, "events", "finished")] == [4, 12]
    with pytest.raises(UserError, match=f"add --amend.*`--resume {folder}` alone"):
        training.here(folder, *flags, "--steps", 4)


def test_what_cannot_be_amended_is_refused(training, folder, tmp_path):
    before = (folder / "run.json").read_text()
    for flags, message in [
        ("--lr 1", "--lr was 0.0005, and is 1.0 now. Undo that, add --amend"),
        ("--amend --lr 1 --wd 0", r": --wd was 0.2, and is 0.0 now. --amend changes only"),
        ("--amend --global-batch-size 10", "--global-batch-size was 50"),
        ("--amend --steps 5", "has done 6 steps"),
    ]:
        with pytest.raises(UserError, match=message):
            command("train", "--resume", folder, *flags.split())
    assert (folder / "run.json").read_text() == before
    words = "--model", training.model, "--train-data", training.data, "--steps", 5
    with pytest.raises(UserError, match=r"no run to change.*Without --name"):
        command("train", *words, "--logs", tmp_path / "logs", "--amend")
    assert not (tmp_path / "logs").exists()


def test_the_limit_on_bad_samples_counts_from_the_new_data(folder, tmp_path):
    data = write_pairs(tmp_path / "data", 100)
    for number in range(12):
        (data.parent / f"{number}.png").write_text("<html>")
    with pytest.raises(UserError, match=r"of (50|100) samples so far are bad"):
        command("train", "--resume", folder, "--amend", "--train-data", data)


def test_a_run_of_the_last_release_can_be_amended(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/samples/run_v1", tmp_path / "sample"))
    folder = tmp_path / "sample/logs/run"
    total = json.loads((folder / "run.json").read_text())["steps"]
    command("train", "--resume", folder, "--amend", "--steps", total + 2, "--stop-at-step", 3)
    assert amendments(folder) == [(2, {"steps": change(total, total + 2)})]
    damage_after(folder, 0)
    command("train", "--resume", folder, "--stop-at-step", 3)
    expected = json.loads((tmp_path / "sample/unbroken.json").read_text())["loss"]
    assert [x["loss"] for x in records(folder)] == pytest.approx(expected[:3], rel=1e-4)


class Towers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = (torch.nn.Linear(3, 4, dtype=torch.float64) for _ in range(2))

    def forward(self, x, y):
        return self.a(x), self.b(y)


def test_an_own_optimiser_keeps_its_state_and_each_groups_share(tmp_path):
    generator = torch.Generator().manual_seed(0)
    data = torch.utils.data.TensorDataset(*torch.randn(2, 8, 3, generator=generator).double())

    def momentum(groups):
        groups[0]["lr"] /= 4
        return torch.optim.SGD(groups, momentum=0.9)

    def parts():
        return {"model": Towers(), "train_data": data, "optimizer": momentum, "workers": 0}

    flags = {"global_batch_size": 8, "lr_scheduler": "const", "warmup": 0, "keep_checkpoints": 0}
    done = hvdclip.train(**parts(), **flags, lr=0.1, steps=3, logs=tmp_path, name="run")
    with pytest.raises(UserError, match="Python objects as its model and train_data and optimizer"):
        command("train", "--resume", done.path)
    longer = hvdclip.train(
        **parts(), **flags, lr=0.02, steps=4, logs=tmp_path, name="run", amend=True
    )
    assert hvdclip.train(**parts(), resume=done).step == longer.step == 4

    weights = [
        load_file(done.path / f"checkpoints/step_0000000{x}/model.safetensors") for x in (2, 3, 4)
    ]
    for name, share in [("a.weight", 1), ("a.bias", 0.25)]:
        velocity = (weights[0][name] - weights[1][name]) / (0.1 * share)
        model = Towers()
        model.load_state_dict(weights[1])
        a, b = (torch.nn.functional.normalize(x, dim=1) for x in model(*data.tensors))
        logits, labels = records(done.path)[3]["logit_scale"] * a @ b.T, torch.arange(8)
        sum(torch.nn.functional.cross_entropy(x, labels) / 2 for x in (logits, logits.T)).backward()
        step = 0.02 * share * (0.9 * velocity + model.get_parameter(name).grad)
        torch.testing.assert_close(weights[2][name], weights[1][name] - step, rtol=1e-6, atol=1e-8)
