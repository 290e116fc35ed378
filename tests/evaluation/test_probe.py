"""`hvdclip probe` in one process."""

import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression

from hvdclip.errors import UserError
from hvdclip.evaluation.probe.head import build_head
from hvdclip.training.trainer import Trainer
from tests.evaluation.labelled import CLASSES, command, rows_of, write_table
from tests.evaluation.test_eval import SAMPLES
from tests.runs import records


@pytest.fixture
def probe(run, data):
    def probe(*words, train=data / "train.csv", test=data / "test.csv"):
        return run("probe", "--train-data", train, "--test-data", test, *words)

    return probe


@pytest.fixture
def embed(model, data, tmp_path):
    def embed(split, *more):
        words = ["--data", data / f"{split}.csv", "--features", "pooled", "--no-captions", *more]
        command("embed", "--model", model, "--output", tmp_path / split, *words)
        return [np.load(tmp_path / split / f"{name}.npy") for name in ("features", "labels")]

    return embed


def accuracy_of_saved(path, vectors, labels):
    scores = build_head(load_file(path))(torch.from_numpy(vectors))
    return np.mean(scores.argmax(1).numpy() == labels)


def test_the_clip_protocol_refits_on_everything_and_saves_its_head(probe, embed, data, tmp_path):
    result = probe()
    metrics, interval, run = result["metrics"], result["confidence_interval"], result["runs"][0]
    assert list(metrics) == [
        "lp_acc1",
        "lp_acc5",
        "lp_mean_per_class_recall",
        "map",
        "mauc",
        "knn_acc1",
    ]
    assert result["protocol"] == "clip" and interval["low"] < metrics["lp_acc1"] < interval["high"]
    assert (run["train_samples"], run["val_samples"]) == (83, 18)
    peer = LogisticRegression(C=1 / result["strength"], tol=1e-8, max_iter=5000)
    assert metrics["lp_acc1"] == pytest.approx(
        peer.fit(*embed("train")).score(*embed("test")), abs=0.02
    )
    assert 0.5 < metrics["lp_acc1"] < 1
    for head in (tmp_path / result["head_file"], SAMPLES / "result.head.safetensors"):
        assert json.loads(safe_open(head, "pt").metadata()["classes"]) == CLASSES
        assert build_head(load_file(head))(torch.zeros(32)).shape == (6,)
    assert accuracy_of_saved(tmp_path / result["head_file"], *embed("test")) == metrics["lp_acc1"]
    # Other test labels change the score, and nothing that was tuned.
    header, *rows = rows_of(data / "test.csv")
    shifted = [[*row[:2], rows[n - 1][2]] for n, row in enumerate(rows)]
    other = probe(test=write_table(tmp_path / "shifted.csv", [header, *shifted]))
    assert other["runs"][0]["sweep"] == run["sweep"] and other["metrics"]["lp_acc1"] < 0.3


def test_few_shot_probes_are_averaged_over_seeds(probe):
    result = probe("--shots", 2, "--seeds", 0, 1, 2, "--features", "projected")
    scores = [run["metrics"]["lp_acc1"] for run in result["runs"]]
    assert len(set(scores)) > 1 and result["metrics"]["lp_acc1"] == pytest.approx(np.mean(scores))
    assert [(run["train_samples"], run["val_samples"]) for run in result["runs"]] == [(12, 12)] * 3
    assert "seeds" in result["confidence_interval"]["method"]
    fixed = probe("--shots", 20, "--strength", 0.5)
    assert fixed["strength"] == 0.5 and fixed["runs"][0]["train_samples"] == 101
    assert "under 20 samples" in fixed["notes"][0]


@pytest.mark.parametrize(("loss", "head"), [("ce", "linear"), ("bce", "mlp"), ("mse", "mlp")])
def test_a_head_learns_with_each_loss(probe, embed, tmp_path, loss, head):
    result = probe("--loss", loss, "--head", head, "--epochs", 150, "--lr", 0.01)
    assert result["protocol"] == "head" and result["metrics"]["lp_acc1"] > 0.6
    saved = accuracy_of_saved(tmp_path / result["head_file"], *embed("test"))
    assert saved == result["metrics"]["lp_acc1"]


def test_multi_label_data_gets_a_head(probe, data):
    tables = {"train": data / "train_tags.csv", "test": data / "test_tags.csv"}
    result = probe("--epochs", 150, "--finetune-epochs", 1, **tables)
    interval = result["confidence_interval"]
    assert result["training"]["loss"] == "bce" and list(result["metrics"]) == [
        "map",
        "mauc",
        "knn_map",
    ]
    assert 0.8 < interval["low"] < result["metrics"]["map"] <= interval["high"]
    for words in (["--protocol", "clip"], ["--loss", "ce"]):
        with pytest.raises(UserError, match="label"):
            probe(*words, **tables)


def test_a_fine_tuned_tower_improves_and_is_saved(probe, embed, tmp_path):
    frozen = probe("--epochs", 2)
    tuning = ["--finetune-epochs", 8, "--finetune-lr", 3e-3, "--global-batch-size", 20]
    tuned = probe("--epochs", 2, *tuning)
    assert tuned["metrics"]["lp_acc1"] > frozen["metrics"]["lp_acc1"] + 0.1
    features = embed("test", "--pretrained", tmp_path / tuned["tower_file"])
    assert (
        accuracy_of_saved(tmp_path / tuned["head_file"], *features) == tuned["metrics"]["lp_acc1"]
    )


def test_fine_tuning_goes_on_from_its_checkpoint(probe, tmp_path, monkeypatch):
    flags = [
        "--epochs",
        2,
        "--finetune-epochs",
        3,
        "--global-batch-size",
        40,
        "--precision",
        "fp64",
    ]
    folder, step = tmp_path / "result.finetune", Trainer._step

    def tuned(*more):
        return load_file(tmp_path / probe(*flags, *more)["tower_file"])

    def fail_in_the_last_epoch(self, *arguments):
        assert self.state.cursor.epoch < 2, "a planned fault"
        return step(self, *arguments)

    unbroken = {name: x.clone() for name, x in tuned().items()}
    tuned("--finetune-lr", 1e-2)  # Other settings replace the folder's run.
    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="planned"):
        patch.setattr(Trainer, "_step", fail_in_the_last_epoch)
        tuned()
    steps = len(records(folder))
    for _ in range(2):  # The second finds it finished.
        torch.testing.assert_close(tuned(), unbroken, rtol=0, atol=1e-12)
    assert [x["step"] for x in records(folder, "events", "resumed")] == [steps]
    assert len(records(folder)) == steps * 3 // 2


def without(table, folder, *classes):
    rows = [row for row in rows_of(table) if row[2] not in classes]
    return write_table(folder / f"{table.stem}_{'_'.join(classes)}.csv", rows)


def test_classes_missing_from_a_split_follow_stated_rules(probe, data, tmp_path):
    train = without(data / "train.csv", tmp_path, "blue", "red")
    test = without(data / "test.csv", tmp_path, "cyan")
    result = probe(
        "--val-data", without(data / "test.csv", tmp_path, "pink"), train=train, test=test
    )
    assert result["notes"] == [
        "classes without a sample are left out of class means: cyan.",
        "classes unseen in training count as mistakes: blue, red.",
    ]
    assert result["metrics"]["lp_acc5"] == 26 / 44
    assert 0.4 < result["metrics"]["lp_mean_per_class_recall"] <= 3 / 5
    assert "mauc" not in probe(test=without(data / "test.csv", tmp_path, *CLASSES[1:]))["metrics"]


def test_what_cannot_be_probed_is_refused(probe, data, tmp_path):
    train, test = data / "train.csv", data / "test.csv"
    one_each = write_table(tmp_path / "one_each.csv", rows_of(train)[:7])
    halves = without(train, tmp_path, *CLASSES[:3]), without(test, tmp_path, *CLASSES[3:])
    for words, tables, message in [
        ([], (without(train, tmp_path, *CLASSES[1:]), test), "1 class"),
        ([], halves, "no sample of any class"),
        ([], (one_each, test), "no sample is left to tune"),
        ([], (test, test), "same as its test data"),
        (
            ["--val-data", data / "pictures"],
            (data / "pictures",) * 2,
            "val data.* same as its test",
        ),
        (["--strength", 1, "--loss", "bce"], (train, test), "--strength belongs"),
        (["--finetune-epochs", 1, "--seeds", 0, 1], (train, test), "one seed"),
    ]:
        with pytest.raises(UserError, match=message):
            probe(*words, train=tables[0], test=tables[1])
