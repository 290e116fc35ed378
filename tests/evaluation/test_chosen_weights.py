"""The start, the best, the average and mixes of a run's weights, exported and evaluated."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import hvdclip
from hvdclip.config.model import ModelConfig
from hvdclip.config.weights import WeightChoice
from hvdclip.errors import UserError
from hvdclip.models.chosen_weights import build_chosen
from hvdclip.models.registry import build_model
from hvdclip.runs import checkpoints, layout
from tests.datasets import write_model
from tests.evaluation.labelled import command, read_result
from tests.models.folders import train

EXPORTED = "open_clip_model.safetensors"


def put(checkpoint, name, weights, **fields):
    save_file(weights, checkpoint / name)
    manifest = json.loads((checkpoint / checkpoints.MANIFEST).read_text()) | fields
    manifest["checksums"][name] = hashlib.sha256((checkpoint / name).read_bytes()).hexdigest()
    (checkpoint / checkpoints.MANIFEST).write_text(json.dumps(manifest))


@pytest.fixture
def weights(trained, model, tmp_path, monkeypatch):
    """Those of ./run, whose start is its best. The weights of step 5 stand in for an average."""
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(trained, Path("run"))
    middle, last = layout.checkpoint_folders(run)
    found = {"ema": checkpoints.read_weights(middle), "last": checkpoints.read_weights(last)}
    found["start"] = build_model(ModelConfig(model=model)).network.state_dict()
    start = shutil.copytree(last, layout.start_path(run))
    put(start, checkpoints.WEIGHTS, found["start"], step=0)
    put(last, checkpoints.AVERAGE, found["ema"])
    (run / "checkpoints/best").symlink_to(start.name)
    return found


def test_an_export_holds_the_chosen_weights_and_says_which(weights, caplog):
    start, ema, last = (weights[x] for x in ("start", "ema", "last"))
    mix = {name: 0.75 * start[name] + 0.25 * ema[name] for name in last}
    for flags, folder, expected, words in [
        ("", "run", last, "weights of step 10. The run's best step by its --best-metric is 0"),
        ("--checkpoint best", "run-best", start, "step 0, from before training. That step is"),
        ("--ema --interpolate 0.25", "run-ema-mix0.25", mix, "0.25 of the averaged weights"),
    ]:
        caplog.clear()
        with caplog.at_level("INFO", "hvdclip"):
            command("export", "run", *flags.split())
        torch.testing.assert_close(load_file(f"exports/{folder}/{EXPORTED}"), dict(expected))
        card = Path("exports", folder, "README.md").read_text()
        assert words in card and words in caplog.text
        assert ("--checkpoint best" in caplog.text) == ("best" not in flags)
        assert ("do not describe a mix" in card) == ("mix" in folder)


def test_an_export_warns_if_only_the_average_was_judged(weights, caplog):
    Path("run/config.yaml").write_text("ema_decay: 0.9\nbest_metric: ema/val_loss\n")
    command("export", "run")
    assert "add --ema" in caplog.text


def test_several_mixes_are_rows_of_one_table(weights, model, data, capsys):
    flags = {"task": "retrieval", "data": data / "test.csv", "workers": 0}
    steps = hvdclip.evaluate(model="run", checkpoints="all", **flags)["results"]
    assert [x["step"] for x in steps] == [0, 5, 10]
    best = hvdclip.evaluate(model="run/checkpoints/best", **flags)
    assert (best["step"], best["metrics"]) == (0, steps[0]["metrics"])
    average = hvdclip.evaluate(model="run", ema=True, **flags)
    assert average["ema"] and average["metrics"] == steps[1]["metrics"] != steps[2]["metrics"]
    capsys.readouterr()
    mixes = hvdclip.evaluate(model=["run", model], interpolate=[0, 0.5, 1], **flags)["results"]
    assert [x.get("interpolate") for x in mixes] == [0, 0.5, 1, None]
    first, half, whole, baseline = (x["metrics"] for x in mixes)
    assert first == baseline == steps[0]["metrics"] != half != whole == steps[2]["metrics"]
    table = capsys.readouterr().out
    assert all(f"interpolate={x} " in table for x in (0.0, 0.5, 1.0)) and "#" not in table


def test_a_head_and_saved_features_remember_their_mix(weights, data):
    sets = ["--train-data", data / "train.csv", "--test-data", data / "test.csv", "--strength", 1]
    command(
        "probe", "--model", "run", "--ema", "--interpolate", 0.5, 1, *sets, "--output", "p.json"
    )
    half, whole = (x["head_file"] for x in read_result(Path("p.json"))["results"])
    assert "step10-ema-mix0.5" in half and "mix1" in whole
    embed = ["--data", data / "test.csv", "--features", "pooled", "--output", "features"]
    command("embed", "--model", "run", "--ema", "--interpolate", 0.5, *embed)
    command("export", "run", "--ema", "--interpolate", 0.5, "--output", "mixed")
    image = data / json.loads(Path("features/samples.jsonl").read_text().split("\n")[0])["key"]
    expected = hvdclip.load_head(half).scores(features=np.load("features/features.npy")[0])
    for head in (hvdclip.load_head(half), hvdclip.load_head(half, model="mixed")):
        torch.testing.assert_close(head.scores(image), expected, atol=1e-4, rtol=0)
    command("predict", "--head", half, "--data", "features", "--output", "labels.csv")
    with pytest.raises(UserError, match="holds others"):
        command("predict", "--head", whole, "--data", "features", "--output", "labels.csv")


def test_a_mix_keeps_counters_and_what_the_loss_added(data, tmp_path):
    model = write_model(tmp_path / "model", {"layers": [1] * 4, "width": 8, "image_size": 32})
    run = train(model, data / "train.csv", tmp_path / "run", "--siglip", "--seed", 3)
    start = build_model(ModelConfig(model=model), seed=3).network.state_dict()
    last = checkpoints.read_weights(layout.checkpoint_path(run, 2))
    choice = WeightChoice(interpolate=0.5, interpolate_from=model)
    mixed = build_chosen(ModelConfig(model=str(run)), choice).network.state_dict()
    kept = [x for x in last if x.startswith("logit_") or x.endswith("num_batches_tracked")]
    assert "logit_bias" in kept and last[kept[-1]] > 0
    expected = {k: x if k in kept else (x + start[k]) / 2 for k, x in last.items()}
    torch.testing.assert_close(dict(mixed), expected)


def test_mistakes_name_their_remedy(trained, model, tmp_path):
    wider = write_model(tmp_path / "wider", {"width": 48})
    mix = [trained, "--interpolate", 0.5]
    for words, message in [
        ([trained, "--ema"], "no averaged weights.*--ema-decay"),
        ([model, "--ema"], "needs a run"),
        (mix, "no checkpoint of its starting weights.*--interpolate-from"),
        ([*mix, "--interpolate-from", wider], "differ in the shape of visual"),
        ([*mix, "--interpolate-from", "ViT-B-32"], "--interpolate-pretrained"),
        ([trained, "--interpolate-from", model], "Add --interpolate"),
        ([trained, "--checkpoint", "best"], "no best checkpoint"),
        ([trained, "--checkpoint", 0], "Choose among 5, 10"),
        ([trained, "--checkpoint", "all"], "best, last or a step"),
        ([model, "--checkpoint", "last"], "Leave out --checkpoint"),
    ]:
        with pytest.raises(UserError, match=message):
            command("export", *words, "--output", tmp_path / "out")
