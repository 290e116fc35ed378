"""What a release offered is still there, and the runs that it began go on as they would have."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hvdclip.config.parsing import flags_of
from hvdclip.config.training import TrainConfig
from hvdclip.training import adamw
from hvdclip.training.defaults import FIRST_DEFAULTS
from tests.evaluation.labelled import command
from tests.jobs import ROOT
from tests.releases import record
from tests.runs import assert_same_run, last_checkpoint, records

RELEASES = sorted(ROOT.glob("tests/samples/release-*"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda x: x.name)


def change_the_defaults(patch):
    """As a later release might."""
    from hvdclip.config import training

    changes = {
        training.OptimizerConfig: {"wd": 0.01, "beta1": 0.5},
        training.BatchConfig: {"batch_size": 16, "seed": 7},
        training.ScheduleConfig: {"warmup": 0.5, "lr_cycles": 0.25},
        training.TrainComputeConfig: {"precision": "amp_bf16"},
    }
    for config, values in changes.items():
        for name, value in values.items():
            patch.setattr(config.__dataclass_fields__[name], "default", value)
    presets = adamw.with_presets

    def other_presets(config, width):
        return presets(replace(config, lr=config.lr or 1e-5, eps=config.eps or 1e-3), width)

    patch.setattr(adamw, "with_presets", other_presets)


@each_release
def test_every_command_flag_name_and_argument_is_still_there(release):
    then, now = json.loads((release / "surface.json").read_text()), record.surface()
    assert sum(map(len, then["commands"].values())) > 250 and len(then["names"]) > 30
    for name, flags in then["commands"].items():
        for flag, (count, *values) in flags.items():
            count_now, *values_now = now["commands"][name][flag]
            assert count_now == count or (count, count_now) == ("None", "+"), (name, flag)
            assert set(values) <= set(values_now) or values_now == ["TEXT"], (name, flag)
    for name, arguments in then["names"].items():
        current = now["names"][name]
        in_order = [x for x in arguments if x.startswith("POSITIONAL")]
        assert current[: len(in_order)] == in_order and set(arguments) <= set(current), name
        assert all("=" in x or "*" in x for x in set(current) - set(arguments)), name


@each_release
@pytest.mark.parametrize("kind", ["image", "audio", "text"])
@pytest.mark.parametrize("since", ["nothing", "new defaults and no model", "a moved model"])
def test_a_run_on_its_defaults_goes_on(release, tmp_path, monkeypatch, kind, since):
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "sample"))
    (folder,) = Path("begun", kind).iterdir()
    words = ["train", *json.loads(Path("runs.json").read_text())[kind].split()]
    start = load_file(last_checkpoint(folder) / "model.safetensors")
    if since == "a moved model":
        Path("models").rename("moved")
        words = [x.replace("models/", "moved/") for x in words] + ["--name", folder.name]
    elif since != "nothing":
        shutil.rmtree("models")
        change_the_defaults(monkeypatch)
    command(*words, "--logs", folder.parent, "--stop-at-step", 4)
    command(*words, "--logs", folder.parent)
    assert list(folder.parent.iterdir()) == [folder]
    assert [x["step"] for x in records(folder, "events", "resumed")] == [2, 4]
    assert "image_resize: pillow" in (folder / "config.yaml").read_text()
    ours = load_file(last_checkpoint(folder) / "model.safetensors")
    theirs = load_file(f"reached/{kind}.safetensors")
    assert ours.keys() == theirs.keys()
    # An attention key's bias has no gradient but rounding, which AdamW scales up.
    names = [x for x in theirs if not x.endswith("bias")]
    a, b, c = (torch.cat([w[x].double().flatten() for x in names]) for w in (ours, theirs, start))
    assert (a - b).norm() < 1e-3 * (c - b).norm()


def test_a_run_keeps_the_defaults_that_it_began_with(training, tmp_path, monkeypatch):
    words = ["train", "--model", training.model, "--train-data", training.data, "--steps", 6]
    words += ["--precision", "fp64", "--logs"]
    with monkeypatch.context() as patch:
        change_the_defaults(patch)
        command(*words, tmp_path / "unbroken")
        command(*words, tmp_path / "continued", "--stop-at-step", 2)
    command(*words, tmp_path / "continued")
    command(*words, tmp_path / "new")
    (unbroken,), (continued,), (new,) = (
        (tmp_path / x).iterdir() for x in ("unbroken", "continued", "new")
    )
    assert_same_run(continued, unbroken)
    assert new.name == unbroken.name
    assert [records(x)[0]["samples"] for x in (unbroken, new)] == [16, 64]


def test_every_flag_that_shapes_the_weights_has_a_first_default():
    shaping = {x.name for x in flags_of(TrainConfig) if x.metadata["trajectory"]}
    assert shaping - FIRST_DEFAULTS.keys() == {"model"}
