"""Several zero-shot and validation sets in one run keep separate scores."""

import shutil
from collections import UserDict, defaultdict

import pytest
import yaml

import hvdclip
from hvdclip.cli.train import read_config
from hvdclip.config.held_out_objects import split_val_data
from hvdclip.errors import UserError
from tests.api import parts
from tests.evaluation.labelled import CLASSES, command, rows_of, write_table
from tests.runs import records

LEAST = ["--model", "tiny", "--train-data", "x.csv", "--steps", "1"]
SHORT = {"steps": 2, "global_batch_size": 16, "workers": 0, "name": "run"}


def read(words):
    return read_config([*LEAST, *words.split()]).validation


def last_results(run):
    return {x["name"]: x["metrics"] for x in records(run, "results")}


@pytest.fixture
def here(data, tmp_path, monkeypatch):
    """Two sets of three classes each, with words for labels and with numbers."""
    monkeypatch.chdir(tmp_path)
    header, *rows = rows_of(data / "test.csv")
    for name, classes in [("cold", CLASSES[:3]), ("warm", CLASSES[3:])]:
        own = [x for x in rows if x[2] in classes]
        write_table(tmp_path / f"{name}.csv", [header, *own])
        numbered = [[*x[:2], classes.index(x[2])] for x in own]
        write_table(tmp_path / f"{name}_numbers.csv", [header, *numbered])
        (tmp_path / f"{name}.txt").write_text("\n".join(classes))
    (tmp_path / "all.txt").write_text("\n".join(CLASSES))
    (tmp_path / "own.txt").write_text("so very {c}\n")
    shutil.copy(data / "templates.txt", tmp_path)
    return tmp_path


def test_each_set_is_scored_as_if_alone(here, model, run, capsys, caplog):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    words = "--train-data cold.csv::warm.csv --steps 3 --global-batch-size 16 --workers 0 "
    words += "--name run --eval-by-steps --val-data cold=cold.csv warm=warm.csv "
    words += (
        "--zeroshot-data cold=cold.csv cold.csv::warm.csv --zeroshot-data warm=warm_numbers.csv "
    )
    words += "--classnames warm=warm.txt --templates templates.txt warm=own.txt "
    words += "--best-metric warm/val_loss --stop-at-step 1"
    command("train", "--model", model, *words.split())
    folder = here / "logs/run"
    command("train", "--config", folder / "config.yaml", "--stop-at-step", 3)
    results = last_results(folder)
    assert list(results) == ["cold/val", "warm/val", "cold/zeroshot", "zeroshot", "warm/zeroshot"]
    assert len(records(folder, "results")) == 4 * 5 and "does nothing" not in caplog.text

    last = folder / "checkpoints/step_00000003"
    for name, flags in {
        "cold/zeroshot": "cold.csv --templates templates.txt",
        "warm/zeroshot": "warm_numbers.csv --templates own.txt --classnames warm.txt",
        "zeroshot": "cold.csv::warm.csv --templates templates.txt",
    }.items():
        alone = run("eval", "--model", last, "--task", "zeroshot", "--data", *flags.split())
        assert results[name] == {f"{name}_{k}": x for k, x in alone["metrics"].items()}
    accuracies = [results[x][f"{x}_acc1"] for x in results if x.endswith("zeroshot")]
    assert len(set(accuracies)) == 3
    for name in ("cold", "warm"):
        alone = run("eval", "--model", last, "--task", "retrieval", "--data", f"{name}.csv")
        rank = "image_to_text_mean_rank"
        assert results[f"{name}/val"][f"{name}/{rank}"] == alone["metrics"][rank]

    warm = [x for x in records(folder, "results") if x["name"] == "warm/val"]
    best = min(warm, key=lambda x: x["metrics"]["warm/val_loss"])["step"]
    assert (folder / "checkpoints/best").resolve().name == (f"step_{best:08}" if best else "start")

    capsys.readouterr()
    command("status", folder)
    command("report", folder, "--output", "report.html")
    tags = EventAccumulator(str(folder / "tensorboard")).Reload().Tags()["scalars"]
    for shown in (capsys.readouterr().out, (here / "report.html").read_text(), " ".join(tags)):
        assert all(metric in shown for metrics in results.values() for metric in metrics)


def test_class_names_are_shared_only_where_the_labels_agree(here, model):
    def train(first, second, classnames, train_data="cold.csv", **flags):
        sets = {"a": first} | ({"b": second} if second else {})
        flags |= SHORT | {"zeroshot_data": sets, "classnames": classnames}
        # It is refused after the class names have been accepted, which spares the training.
        hvdclip.train(model, train_data, best_metric="none", **flags)

    for sets in [("cold.csv", "warm.csv"), ("cold_numbers.csv", "warm_numbers.csv")]:
        with pytest.raises(UserError, match=r"classes of both a=cold.* and b=warm.*a=FILE"):
            train(*sets, "cold.txt")
    write_table(here / "labels.csv", [x[::2] for x in rows_of(here / "cold_numbers.csv")])
    with pytest.raises(UserError, match=r"both a=warm_numbers\.csv and labels\.csv"):
        train("warm_numbers.csv", None, "cold.txt", "labels.csv", templates="own.txt")
    for accepted in [
        ("cold.csv", "warm.csv", "all.txt"),
        ("cold_numbers.csv", "warm_numbers.csv", ["cold.txt", {"b": here / "warm.txt"}]),
    ]:
        with pytest.raises(UserError, match="unknown --best-metric"):
            train(*accepted)
    with pytest.raises(UserError, match=r"the set named b in --zeroshot-data: .*gone\.csv"):
        train("cold.csv", "gone.csv", None)


def test_datasets_of_ones_own(tmp_path):
    sets = {"near": parts.Pairs(15, seed=1), "far": "tests.api.parts:Pairs"}
    both = parts.train(tmp_path, val_data=sets, steps=1, workers=0).path
    alone = parts.train(tmp_path, val_data=sets["near"], steps=1, workers=0, name="alone").path
    results, expected = last_results(both), last_results(alone)["val"]
    assert results["near/val"] == {f"near/{k}": x for k, x in expected.items()}
    assert results["far/val"]["far/val_loss"] != expected["val_loss"]
    stored = [yaml.safe_load((x / "config.yaml").read_text())["val_data"] for x in (both, alone)]
    assert stored == [sets | {"near": "<Pairs>"}, "<Pairs>"]
    with pytest.raises(UserError, match=r"--val-data far=x\.csv names files"):
        parts.train(tmp_path, val_data=sets | {"far": "x.csv"})


def test_a_dataset_is_not_taken_for_several_sets():
    class ByFile(UserDict):
        def __getitem__(self, index):
            return list(self.data.values())[index]

    for dataset in [{0: "a", 1: "b"}, ByFile(a=1), [("a.png", "a")], ["x=1", "y=2"], [{"a": "b"}]]:
        assert split_val_data(dataset, for_own_module=True)[1][""] is dataset
    for sets in [["a=mine:one", "b=mine:other"], defaultdict(list, a="x"), UserDict(a="x")]:
        assert split_val_data(sets, for_own_module=True) == (sets, {})
    assert split_val_data(["x=1", "y=2"], for_own_module=False) == (["x=1", "y=2"], {})


def test_names_and_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "split=val").mkdir()
    paths = (
        "split=val split=val/*.tar split={val,test}/a split=val::b ./a=b https://x.invalid/a?b=c"
    )
    for path in paths.split():
        assert read(f"--val-data first --val-data {path}").val_data == path
        assert read(f"--val-data a={path}").val_data == {"a": path}
    repeated = read("--imagenet-val a=x old --zeroshot-data new --zeroshot-data b=y::z")
    assert repeated.zeroshot_data == {"a": "x", "": "new", "b": "y::z"}
    (tmp_path / "run.yaml").write_text("val-data: {split: val}\nzeroshot-data: [x, a=y, b: z]")
    from_file = read("--config run.yaml")
    assert from_file.val_data == {"split": "val"}
    assert from_file.zeroshot_data == {"": "x", "a": "y", "b": "z"}
    assert read_config([*LEAST, "--config", "run.yaml", "--val-data", ""]).validation.val_data == ""
    for words, message in {
        "--val-data x y": "Write NAME=PATH for each",
        "--val-data a=x --val-data a=y": "a is there twice",
        "--val-data a,b=x": "another name than 'a,b'",
        "--val-data =x": "another name than ''",
        "--val-data a=": "a path for a",
        "--zeroshot-data a=x --templates b=y": "--templates b=y .* Use one of a,",
        "--zeroshot-data x --classnames a=y": "--classnames a=y .* Name a set",
    }.items():
        with pytest.raises(UserError, match=message):
            read(words)
