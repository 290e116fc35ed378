"""What a run takes from the model with which it starts: its defaults, and the scores to beat."""

import json
import logging
import re
import shutil
from unittest import mock

import pytest
import torch
import yaml
from safetensors.torch import load_file

from hvdclip.assembly import starting_model
from hvdclip.errors import UserError
from hvdclip.evaluation.changes import changes_in
from tests.datasets import write_model
from tests.models.folders import command
from tests.runs import assert_same_run, last_checkpoint, records


@pytest.fixture(autouse=True)
def log(caplog):
    caplog.set_level(logging.INFO, "hvdclip")
    return caplog


def train(model, data, run, *more):
    """Returns the settings that it used."""
    usual = ["--steps", 4, "--global-batch-size", 8, "--save-frequency", 0, "--report-to", "none"]
    place = ["--logs", run.parent, "--name", run.name]
    command("train", "--model", model, "--train-data", data, *usual, *place, *more)
    return yaml.safe_load((run / "config.yaml").read_text())


def weights(checkpoint):
    return load_file(checkpoint / "model.safetensors")


def test_defaults_follow_the_starting_point(files, training, folder_of, tmp_path, log):
    pictures, texts, text = files / "train.csv", files / "pairs.jsonl", f"hf:{files}/encoder"
    vit, siglip = f"local-dir:{files}/vit", f"hf:{folder_of('siglip')}"
    temperature, empty = "--loss-options temperature=0.05", tmp_path / "empty.yaml"
    empty.write_text("lr:\nwd:\nloss:\nloss-options:\n")
    cases = [
        (training.model, pictures, [], 5e-4, 0.2, None),
        (vit, pictures, [], 1e-5, 0.1, "--lr 1e-05, --wd 0.1"),
        (tmp_path / "0", pictures, ["--wd", 0], 1e-5, 0, "--lr 1e-05"),
        (vit, pictures, ["--lora-rank", 2], 2e-4, 0.1, "--lr 0.0002, --wd 0.1"),
        (siglip, pictures, ["--lr", 1e-3], 1e-3, 0.1, "--loss siglip, --wd 0.1"),
        (siglip, pictures, ["--loss", "clip"], 1e-5, 0.1, "--lr 1e-05, --wd 0.1"),
        (text, texts, [], 5e-5, 0.01, f"--lr 5e-05, --wd 0.01, {temperature}"),
        (text, texts, ["--loss-options", "temperature=0.5"], 5e-5, 0.01, "--lr 5e-05, --wd 0.01"),
        (siglip, pictures, ["--config", empty], 1e-5, 0.1, "--loss siglip, --lr 1e-05, --wd 0.1"),
    ]
    for number, (model, data, flags, lr, wd, stated) in enumerate(cases):
        log.clear()
        run = tmp_path / str(number)
        used = train(model, data, run, "--warmup", 0, *flags)
        assert (records(run)[0]["lr"], used["wd"]) == (lr, wd), number
        assert re.findall(r"the defaults are (.*)\.", log.text) == [stated] * bool(stated)
        assert (run / "checkpoints/start").exists() == bool(stated)
    for model, data, default, flags in [
        (siglip, pictures, "4", ["--lr", 1e-3, "--siglip"]),
        (text, texts, "6", temperature.split()),
    ]:
        train(model, data, tmp_path / f"{default}-stated", "--warmup", 0, *flags)
        assert_same_run(tmp_path / f"{default}-stated", tmp_path / default)


@pytest.mark.parametrize("is_older", [False, True])
def test_a_run_keeps_the_defaults_with_which_it_began(files, tmp_path, is_older):
    """Before defaults followed the model, a pretrained one got those of any other."""
    start = f"hf:{files}/encoder", files / "pairs.jsonl"
    follow = (lambda setup, _: setup) if is_older else starting_model.following_the_model
    with mock.patch.object(starting_model, "following_the_model", follow):
        train(*start, tmp_path / "whole")
        train(*start, tmp_path / "run", "--stop-at-step", 2)
    train(*start, tmp_path / "run", "--stop-at-step", 3)
    command("train", "--resume", tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert (max(x["lr"] for x in records(tmp_path / "run")) > 1e-4) == is_older


def test_a_model_that_wants_prompts_says_so(files, tmp_path, log):
    model = f"hf:{shutil.copytree(files / 'encoder', tmp_path / 'e5-small-v2')}"
    train(model, files / "pairs.jsonl", tmp_path / "with", "--query-prompt", "query: ")
    assert "prompts" not in log.text.replace(tmp_path.name, "")
    train(model, files / "pairs.jsonl", tmp_path / "without")
    assert log.text.count("Add --query-prompt 'query: ' --document-prompt 'passage: '") == 1


def test_a_fall_is_reported_and_the_start_can_be_the_best(files, tmp_path, log):
    """The second run learns the colours under the wrong names."""
    scored = ["--zeroshot-data", files / "pictures/test", "--templates", files / "templates.txt"]
    scored += ["--lr", 1e-3, "--warmup", 2, "--steps", 30, "--global-batch-size", 24]
    scored += ["--best-metric", "zeroshot_acc1", "--zeroshot-frequency", 99]
    good, bad = tmp_path / "good", tmp_path / "bad"
    train(
        write_model(tmp_path / "new", text={"width": 32}), files / "pictures/train", good, *scored
    )
    first, last = (x["metrics"]["zeroshot_acc1"] for x in records(good, "results"))
    row = f"zeroshot_acc1 {first:.4f} {last:.4f} {last - first:+.4f}"
    assert last > first + 0.1 and row in " ".join(log.text.split())
    assert "worse" not in log.text and "are those of step 30" in log.text

    classes = sorted((files / "pictures/train").iterdir())
    for folder, wrong in zip(classes, [*classes[3:], *classes[:3]], strict=True):
        shutil.copytree(folder, tmp_path / "wrong" / wrong.name)
    train(good, tmp_path / "wrong", bad, *scored, "--stop-at-step", 5)
    command("train", "--resume", bad)
    assert [x["step"] for x in records(bad, "results")] == [0, 30]
    start, end = (x["metrics"]["zeroshot_acc1"] for x in records(bad, "results"))
    assert start == last
    assert f"worse than it began: zeroshot_acc1 went from {start:.4f} to {end:.4f}" in log.text
    assert "are the starting weights" in log.text
    command("export", bad, "--checkpoint", "best", "--output", tmp_path / "best")
    exported = load_file(tmp_path / "best/open_clip_model.safetensors")
    torch.testing.assert_close(exported, weights(last_checkpoint(good)), rtol=0, atol=0)
    command("status", bad), command("report", bad)


def test_the_first_evaluation_can_be_left_out_and_changes_no_step(files, tmp_path):
    start = f"hf:{files}/encoder", files / "pairs.jsonl"
    for name, flags, steps in [("with", [], [0, 4]), ("without", ["--no-eval-at-start"], [4])]:
        train(*start, tmp_path / name, "--val-data", start[1], *flags)
        assert [x["step"] for x in records(tmp_path / name, "results")] == steps
    assert_same_run(tmp_path / "with", tmp_path / "without")


def test_scores_on_other_data_are_not_compared(files, tmp_path, log):
    start = f"local-dir:{files}/vit", files / "train.csv", tmp_path / "run"
    same = "--zeroshot-data", files / "pictures/test"
    train(*start, *same, "--val-data", files / "test.csv", "--stop-at-step", 2)
    train(*start, *same, "--val-data", files / "train.csv")
    closing = log.text.partition("val had other data at step 0")[2]
    assert "zeroshot_acc1" in closing and "val_loss" not in closing


@pytest.mark.parametrize(
    ("start", "end", "falls"),
    [
        ({"a/zeroshot_acc1": 0.7, "a/zeroshot_acc5": 0.9}, [0.6, 0.8], ["a/zeroshot_acc1"]),
        ({"nDCG@10": 0.7, "R@1": 0.5, "val_loss": 1}, [0.699, 0.4, 2], []),
        ({"val_loss": 1.0}, [1.1], ["val_loss"]),
        ({"val_loss": 1.0, "mine": 0.5}, [0.9, 0.4], ["mine"]),
        ({"val_loss": None}, [1.0], []),
    ],
)
def test_what_counts_as_a_fall(start, end, falls):
    results = [
        {"name": "set", "step": 0, "metrics": start},
        {"name": "set", "step": 9, "metrics": dict(zip(start, end, strict=True))},
    ]
    assert [x.metric for x in changes_in(results, 9, "mine") if x.is_fall] == falls


@pytest.mark.parametrize("kind", ["open_clip", "clip", "text"])
def test_each_layer_moves_at_its_own_rate(files, folder_of, tmp_path, kind):
    """Adam's first step moves a weight by its learning rate."""
    factors = {
        "open_clip": {
            "visual.proj": 2,
            "visual.transformer.resblocks.1.mlp.c_fc.weight": 1,
            "visual.transformer.resblocks.0.mlp.c_fc.weight": 1 / 2,
            "visual.conv1.weight": 1 / 4,
            "text_projection": 3,
            "transformer.resblocks.0.attn.in_proj_weight": 3 / 16,
            "token_embedding.weight": 3 / 64,
            "logit_scale": 1,
        },
        "clip": {
            "visual_projection.weight": 2,
            "vision_model.encoder.layers.0.mlp.fc1.weight": 1 / 2,
            "text_model.encoder.layers.1.mlp.fc1.weight": 3 / 4,
            "logit_scale": 1,
        },
        "text": {
            "encoder.layer.1.output.dense.weight": 3,
            "encoder.layer.0.output.dense.weight": 3 / 4,
            "embeddings.word_embeddings.weight": 3 / 16,
        },
    }[kind]
    start = {
        "open_clip": (f"local-dir:{files}/vit", files / "train.csv"),
        "clip": (f"hf:{folder_of('clip')}", files / "train.csv"),
        "text": (f"hf:{files}/encoder", files / "pairs.jsonl"),
    }[kind]
    flags = ["--lr", 1e-3, "--warmup", 0, "--wd", 0, "--eps", 1e-14, "--precision", "fp64"]
    flags += ["--text-lr-factor", 3, "--text-layer-decay", 0.25]
    image, run = ["--image-lr-factor", 2, "--image-layer-decay", 0.5], tmp_path / "run"
    if kind == "text":
        with pytest.raises(UserError, match="no image tower"):
            train(*start, run, *image)
    else:
        flags += image
    train(*start, run, *flags, "--stop-at-step", 1)
    before, after = weights(run / "checkpoints/start"), weights(last_checkpoint(run))
    moved = {name: (after[name] - before[name]).abs().max().item() / 1e-3 for name in factors}
    assert moved == pytest.approx(factors, rel=1e-6)
    command("train", "--resume", run), train(*start, tmp_path / "whole", *flags)
    assert_same_run(run, tmp_path / "whole")
    assert json.loads((run / "run.json").read_text())["settings"]["text_layer_decay"] == 0.25
