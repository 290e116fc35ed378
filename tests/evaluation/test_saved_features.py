"""Probes on features that `embed` or NumPy has saved."""

import json

import numpy as np
import pytest

import hvdclip
from hvdclip.errors import UserError
from tests.evaluation.labelled import CLASSES


@pytest.fixture(scope="module")
def folders(model, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedded")
    for name in ("train", "test", "train_tags", "test_tags"):
        hvdclip.embed(
            model=model, data=data / f"{name}.csv", features="pooled", output=folder / name
        )
    return folder


def arrays_of(folder):
    return np.load(folder / "features.npy"), np.load(folder / "labels.npy")


@pytest.mark.parametrize(("tags", "flags"), [("", {}), ("_tags", {"epochs": 3})])
def test_embed_folders_give_the_models_result(model, data, folders, tags, flags):
    splits = ("train", "test")
    saved = hvdclip.probe(**{f"{x}_data": folders / f"{x}{tags}" for x in splits}, **flags)
    direct = hvdclip.probe(
        model=model, **{f"{x}_data": data / f"{x}{tags}.csv" for x in splits}, **flags
    )
    assert saved == direct | {"train_data": saved["train_data"]}


SAVERS = {
    "{}.npy": lambda n, x, y: (np.save(n, x), np.save(f"{n}_labels", y)),
    "X_{}.npy": lambda n, x, y: (
        np.save(f"X_{n}", np.asfortranarray(x, ">f8")),
        np.save(f"y_{n}", y[:, None] + 1.0),
    ),
    "{}_features.npy": lambda n, x, y: (
        np.save(f"{n}_features", x[:, :, None, None]),
        np.savetxt(f"{n}_labels.txt", y),
    ),
    "{}-embeddings.npy": lambda n, x, y: (
        np.save(f"{n}-embeddings", x),
        np.savetxt(f"{n}-labels.csv", np.array(CLASSES)[y], "%s", header="label", comments=""),
    ),
    "{}.npz": lambda n, x, y: np.savez_compressed(n, features=x, labels=np.eye(6)[y], ids=y),
}


@pytest.mark.parametrize("name", SAVERS)
def test_arrays_as_users_save_them(folders, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for split in ("train", "test"):
        SAVERS[name](split, *arrays_of(folders / split))
    wanted = hvdclip.probe(train_data=folders / "train", test_data=folders / "test", strength=1)
    got = hvdclip.probe(train_data=name.format("train"), test_data=name.format("test"), strength=1)
    assert got["metrics"] == wanted["metrics"]


def test_rows_of_0_and_1_in_text_are_several_labels_and_copies_are_counted(folders, tmp_path):
    vectors, labels = arrays_of(folders / "train")
    for name, rows in [("train", slice(80)), ("test", slice(70, None))]:
        np.save(tmp_path / name, vectors[rows])
        np.savetxt(tmp_path / f"{name}_labels.txt", labels[rows, None] > np.arange(3), "%d")
    data = {f"{x}_data": tmp_path / f"{x}.npy" for x in ("train", "test")}
    result = hvdclip.probe(**data, epochs=2)
    assert result["training"]["loss"] == "bce" and result["notes"][0].startswith("10 test sample")


def test_folds_come_from_a_file(folders, tmp_path):
    np.savetxt(tmp_path / "folds.txt", np.arange(101) // 51)
    result = hvdclip.probe(train_data=folders / "train", folds=tmp_path / "folds.txt", strength=1)
    assert [x["train_samples"] for x in result["runs"]] == [50, 51]


def test_features_that_cannot_be_probed_are_refused(
    model, trained, data, folders, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    vectors, labels = arrays_of(folders / "test")
    for name, x, y in [
        ("nan", np.where(np.arange(53)[:, None] == 7, np.nan, vectors), labels),
        ("short", vectors, labels[1:]),
        ("narrow", vectors[:, 1:], labels),
        ("pickled", vectors, labels.astype(object)),
        ("tokens", vectors.reshape(53, 4, 8), labels),
        ("gap", vectors, np.where(labels == 2, "NA", labels.astype(str))),
        ("leak", *arrays_of(folders / "train")),
    ]:
        np.save(name, x), np.save(f"{name}_labels", y)
    np.save("alone", vectors)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "alone.npy").read_bytes()[:-9])
    hvdclip.embed(model=trained, data=data / "test.csv", features="pooled", output="other")
    hvdclip.embed(model=model, data=data / "test.csv", features="pooled", output="newer")
    (tmp_path / "newer/embedding.json").write_text(json.dumps({"format_version": 2}))
    for test, flags, message in [
        ("nan.npy", {}, "row 7 .*not finite"),
        ("short.npy", {}, "52 entries.* 53 rows"),
        ("narrow.npy", {}, "width 32.* width 31"),
        ("pickled.npy", {}, "never loads"),
        ("tokens.npy", {}, "Pool them"),
        ("gap.npy", {}, "'NA' among its numbers"),
        ("leak.npy", {}, "same as its test data"),
        ("alone.npy", {}, "--test-labels"),
        ("cut.npy", {}, "damaged"),
        ("other", {}, "same model"),
        ("newer", {}, "Upgrade"),
        (data / "test.csv", {}, "no saved features"),
        (folders / "test", {"features": "projected"}, "holds pooled"),
        (folders / "test", {"model": model}, "Leave out --model"),
        (folders / "test", {"finetune_epochs": 1}, "cannot be fine-tuned"),
    ]:
        with pytest.raises(UserError, match=message):
            hvdclip.probe(train_data=folders / "train", test_data=test, **flags)
