"""`predict`, `load_head`, `search` and `check --model`."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import hvdclip
from hvdclip.config.data import ReadConfig
from hvdclip.config.model import ComputeConfig, EncoderConfig, ModelConfig
from hvdclip.errors import UserError
from hvdclip.evaluation.features.encoder import Encoder
from tests.evaluation.labelled import CLASSES, command, read_result, rows_of, write_table
from tests.faults import Faults, fault
from tests.jobs import HVDCLIP, ROOT, elastic_horovodrun, run


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def predict(head, data, *more):
    command("predict", "--head", head, "--data", data, "--output", "labels.csv", *more)
    with open("labels.csv", newline="") as file:
        return list(csv.DictReader(file))


def accuracy(rows):
    """Each file lies in the folder of its class."""
    return np.mean([row["label"] == Path(row["file"]).parent.name for row in rows])


def probe(data, tags="", **flags):
    tables = {f"{x}_data": data / f"{x}{tags}.csv" for x in ("train", "test")}
    return hvdclip.probe(**tables, output="probe.json", **flags)


@pytest.mark.parametrize(
    "flags",
    [
        {"features": "projected", "shots": 2},
        {"head": "mlp", "loss": "bce", "epochs": 30},
        {"model": "timm:test_resnet", "epochs": 2, "finetune_epochs": 1, "finetune_lr": 1e-2},
    ],
    ids=["few shots", "mlp", "a fine-tuned single tower"],
)
def test_a_head_reproduces_its_probe(model, data, flags):
    result = probe(data, **{"model": model} | flags)
    rows, head = predict("probe.json", data / "test.csv"), hvdclip.load_head(result["head_file"])
    assert list(rows[0]) == ["file", "label", "score"] and head.classes == CLASSES
    assert accuracy(rows) == result["metrics"]["lp_acc1"]
    files = [data / row["file"] for row in rows]
    assert head.predict(files) == [row["label"] for row in rows] and head.predict([]) == []
    assert head.predict(Image.open(files[0])) == rows[0]["label"]
    scores = [float(row["score"]) for row in rows]
    assert head.scores(files).amax(1).tolist() == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("name", ["clip", "tuned"])
def test_a_head_and_features_that_a_release_saved(tmp_path, monkeypatch, name):
    samples = ROOT / "tests/samples"
    monkeypatch.chdir(shutil.copytree(samples / "probes-dddf783", tmp_path / "sample"))
    wanted = read_result(Path(f"{name}.json"))["metrics"]["lp_acc1"]
    for head in (f"{name}.json", f"{name}.head.safetensors"):
        assert accuracy(predict(head, "data")) == wanted
    if name == "clip":
        assert accuracy(predict("clip.json", "test-features")) == wanted
        again = hvdclip.probe(train_data="train-features", test_data="test-features", strength=0.01)
        assert again["metrics"]["lp_acc1"] == wanted
        command("search", "test-features", next(Path("data/test").rglob("*.png")))
        command("report", "clip.json", "tuned.json")


@pytest.mark.parametrize("kind", ["image", "audio", "text"])
def test_a_model_has_the_fingerprint_that_heads_have_stored(kind):
    stored = json.loads((ROOT / "tests/samples/models/fingerprints.json").read_text())[kind]
    (folder,) = ROOT.glob(f"tests/samples/release-dddf783/begun/{kind}/*")
    settings = EncoderConfig(compute=ComputeConfig(precision="fp64"))
    encoder = Encoder.build(ModelConfig(model=str(folder)), settings, 0)
    now = encoder.provenance("pooled", ReadConfig())
    assert now.parameters == stored["parameters"]
    assert now.trial == pytest.approx(stored["trial"], abs=1e-3)


def test_a_head_keeps_to_its_checkpoint_wherever_that_is(trained, data, tmp_path, monkeypatch):
    shutil.copytree(trained, "run")
    Path("run/checkpoints/step_00000010").rename("later")
    result = probe(data, model="run", strength=0.1)
    Path("later").rename("run/checkpoints/step_00000010")
    monkeypatch.chdir(Path("run"))
    wanted = predict("../probe.json", data / "test.csv")
    assert accuracy(wanted) == result["metrics"]["lp_acc1"]
    monkeypatch.chdir(tmp_path)
    Path("run").rename("moved")
    early = "moved/checkpoints/step_00000005"
    assert predict("probe.json", data / "test.csv", "--model", early) == wanted
    hvdclip.embed(model=early, data=data / "test.csv", features="pooled", output="same")
    hvdclip.embed(model="moved", data=data / "test.csv", features="pooled", output="other")
    assert predict("probe.json", "same") == wanted
    hvdclip.probe(
        train_data="same",
        folds=write_table(tmp_path / "f", [[n % 5] for n in range(53)]),
        strength=1,
        output="folds.json",
    )
    for head, source, more, message in [
        ("probe.json", data / "test.csv", [], "If it has been moved"),
        ("probe.json", data / "test.csv", ["--model", "moved"], "does not have the weights"),
        ("probe.json", "other", [], "holds others"),
        ("probe.json", "labels.csv", [], "would replace"),
        ("folds.json", "same", [], "names no head"),
        (f"{early}/model.safetensors", "same", [], "not a probe's head"),
    ]:
        with pytest.raises(UserError, match=message):
            predict(head, source, *more)


def test_the_same_weights_with_other_preprocessing_are_refused(model, data):
    probe(data, model=model, strength=1)
    config = (
        shutil.copytree(model.removeprefix("local-dir:"), Path("other")) / "open_clip_config.json"
    )
    assert predict("probe.json", data / "test.csv", "--model", "other")
    changed = json.loads(config.read_text()) | {"preprocess_cfg": {"mean": [0, 0, 0]}}
    config.write_text(json.dumps(changed))
    with pytest.raises(UserError, match="gives other features"):
        predict("probe.json", data / "test.csv", "--model", "other")


def test_every_sample_gets_its_row_also_in_a_job_that_loses_a_worker(model, data, tmp_path):
    probe(data, model=model, strength=1)
    header, *rows = rows_of(data / "test.csv")
    wanted = [x["label"] for x in predict("probe.json", data / "test.csv")]
    shutil.copy(rows[0][0], "=1+1.png")
    rows[0][0], rows[1][0], rows[2][1:], wanted[1] = "=1+1.png", "missing.png", ["", ""], ""
    alone = predict("probe.json", write_table(tmp_path / "new.csv", [header, *rows]))
    assert [x["label"] for x in alone] == wanted
    assert [x["file"] for x in alone[:2]] == ["'=1+1.png", "missing.png"]
    faults = Faults(
        tmp_path / "faults",
        fault("hvdclip.models.open_clip.towers:ImageTower.encode", rank=0, call=2),
    )
    words = ["predict", "--head", "probe.json", "--data", "new.csv", "--output", "job.csv"]
    run(*elastic_horovodrun(2), *HVDCLIP, *words, "--batch-size", 8, env=faults.env)
    job = csv.DictReader(Path("job.csv").read_text().splitlines())
    assert not faults.unfired() and [x["label"] for x in job] == wanted


def test_a_multi_label_head_gives_each_of_its_labels(model, data):
    probe(data, "_tags", model=model, epochs=100, knn=0)
    rows, head = predict("probe.json", data / "test.csv"), hvdclip.load_head("probe.json")
    files = list(dict.fromkeys(row["file"] for row in rows))
    names = [[x["label"] for x in rows if x["file"] == file and x["label"]] for file in files]
    assert len(files) == 53 < len(rows) and head.predict([data / x for x in files]) == names
    wanted = [set(json.loads(row[1])) for row in rows_of(data / "test_tags.csv")[1:]]
    assert np.mean([set(x) == y for x, y in zip(names, wanted, strict=True)]) > 0.5


def test_search_ranks_by_the_models_own_cosine(trained, data, capsys):
    def search(*words):
        capsys.readouterr(), command("search", *words, "--json", "--top", 4)
        return json.loads(capsys.readouterr().out)["matches"]

    for features in ("projected", "pooled"):
        hvdclip.embed(
            model=trained, data=data / "captions.json", features=features, output=features
        )
    model, files = hvdclip.load_model(trained), [x[0] for x in rows_of(data / "test.csv")[1:]]
    cosines, rows = (model.encode_image(files) @ model.encode_text("red")).topk(4)
    found = search("projected", "--device", "cpu", "red")
    assert [data / x["file"] for x in found] == [files[x] for x in rows]
    assert [x["score"] for x in found] == pytest.approx(cosines.tolist(), abs=1e-5)
    for folder in ("projected", "pooled"):
        best = search(folder, files[9])[0]
        assert (best["row"], best["score"]) == (9, pytest.approx(1, abs=1e-5))
    best = search("projected", "2 5 very very yellow", "--captions")[0]
    assert (best["row"], best["captions"]) == (5, ["2 5 very very yellow"])
    for words, message in [
        (["pooled", "red"], "--features projected"),
        (["projected", "kite.png"], "no file kite.png"),
        ([data, "red"], "not a finished folder"),
    ]:
        with pytest.raises(UserError, match=message):
            search(*words)


def test_check_lists_planted_mistakes(model, data, tmp_path, capsys):
    rows = [[file, name] for file, _, name in rows_of(data / "train.csv")[1:]]
    clean = write_table(tmp_path / "clean.csv", [["filepath", "title"], *rows])
    flags = {"steps": 80, "global_batch_size": 20, "lr": 5e-3, "warmup": 5, "save_frequency": 0}
    trained = hvdclip.train(model, clean, **flags, report_to="none").path
    planted = {6: "yellow", 40: "cyan", 74: "pink"}  # The opposite colours.
    for row, name in planted.items():
        rows[row][1] = name
    (tmp_path / "templates.txt").write_text("{c}\n")
    for column, key in [("title", "caption"), ("label", "label")]:
        table = write_table(tmp_path / f"{key}.csv", [["filepath", column], *rows])
        words = ["--model", trained, "--top", 3, "--templates", "templates.txt"]
        capsys.readouterr(), command("check", table, *words, "--json", "--preview", "sheet.png")
        found = json.loads(capsys.readouterr().out)["least_believed"]
        assert {x["id"]: x[key] for x in found} == planted
        shown = torch.tensor(np.array(Image.open("sheet.png"))[8:232, 8:232]).float().mean((0, 1))
        own = np.array(Image.open(found[0]["file"])).mean((0, 1))
        assert shown.tolist() == pytest.approx(own, abs=2)
