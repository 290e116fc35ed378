"""Several models, checkpoints and shots in one job, and their comparison."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

import hvdclip
from hvdclip.data.modalities.image import ImageTransform
from hvdclip.errors import UserError
from hvdclip.evaluation.comparison import compare
from hvdclip.evaluation.probe.task import Probe
from tests.evaluation.labelled import SIZES, command, read_result, rows_of, write_table
from tests.evaluation.test_eval import SAMPLES
from tests.faults import Faults, fault
from tests.jobs import HVDCLIP, require, run
from tests.models.backbones import write_backbone

IMAGES = sum(SIZES.values())


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    write_backbone(folder := tmp_path_factory.mktemp("backbone"), "dinov2")
    return f"hf:{folder}"


@pytest.fixture
def tables(data):
    return {"train_data": data / "train.csv", "test_data": data / "test.csv"}


@pytest.fixture
def calls(monkeypatch):
    """Counts the images that are decoded, and the probes that are fitted."""
    counts = {ImageTransform: 0, Probe: 0}

    def count(owner, name):
        method = getattr(owner, name)

        def counted(*arguments):
            counts[owner] += 1
            return method(*arguments)

        monkeypatch.setattr(owner, name, counted)

    count(ImageTransform, "__call__"), count(Probe, "run")

    def since_last():
        found = tuple(counts.values())
        counts.update(dict.fromkeys(counts, 0))
        return found

    return since_last


def test_a_sweep_equals_its_single_probes_and_skips_what_is_done(
    trained, backbone, tables, tmp_path, calls, monkeypatch
):
    folder = shutil.copytree(trained, tmp_path / "run")
    flags = tables | {"seeds": [0, 1], "feature_cache_gb": 0, "workers": 0}
    sweep = flags | {"checkpoints": "all", "shots": [2, "all"], "output": tmp_path / "study.json"}
    first = hvdclip.probe(model=folder, **sweep)["results"]
    assert calls() == (2 * IMAGES, 4)
    assert [(x["step"], x["shots"]) for x in first] == [(5, 2), (5, None), (10, 2), (10, None)]
    alone = hvdclip.probe(model=folder / "checkpoints/step_00000005", shots=2, **flags)
    assert alone["runs"] == first[0]["runs"] != first[2]["runs"] and calls() == (IMAGES, 1)

    # A job that fails in a new model loses none of the results that it had not reached.
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Probe, "_notes", lambda self, _: [][: 1 // (self.config.shots != ("all",))])
        hvdclip.probe(model=[backbone, folder], **sweep)
    assert read_result(sweep["output"])["unfinished"]["missing"] == 5 and calls() == (IMAGES, 2)
    both = hvdclip.probe(model=[backbone, folder], **sweep)
    assert both["results"][2:] == first and calls() == (IMAGES, 1)
    assert hvdclip.probe(model=[backbone, folder], **sweep) == both == read_result(sweep["output"])
    assert calls() == (0, 0) and "unfinished" not in both

    (tmp_path / first[0]["head_file"]).unlink()
    assert hvdclip.probe(model=folder, **sweep)["results"] == first and calls() == (IMAGES, 1)
    steps = sorted(folder.glob("checkpoints/step_*"))
    shutil.rmtree(steps[1]), shutil.copytree(steps[0], steps[1])
    retrained = hvdclip.probe(model=folder, **sweep)["results"]
    assert retrained[2]["runs"] == first[0]["runs"] and calls() == (IMAGES, 2)
    for change in ({"strength": 1}, {"test_data": tables["test_data"].with_name("pictures")}):
        hvdclip.probe(model=folder, **sweep | {"checkpoints": [5], "shots": 2} | change)
        assert calls() == (IMAGES, 1)


def test_a_result_is_kept_only_while_its_bad_samples_are_bad(
    model, data, tmp_path, calls, monkeypatch
):
    # As in a large dataset, whose fingerprint reads the content of few files.
    monkeypatch.setattr("hvdclip.data.formats.folders.content_digest", lambda _: "")
    folder = shutil.copytree(data / "pictures", tmp_path / "pictures")
    file, flags = folder / "test/red/004.png", {"train_data": folder, "test_data": folder}
    flags |= {"model": model, "shots": [1, 2], "strength": 1, "output": tmp_path / "out.json"}
    content = file.read_bytes()
    for now, fitted, samples in [(bytes(len(content)), 2, 52), (None, 0, 52), (content, 2, 53)]:
        if now:
            file.write_bytes(now)
        assert hvdclip.probe(**flags)["results"][1]["samples"] == samples and calls()[1] == fitted


def test_a_table_says_what_else_differs():
    def result(model, step, **more):
        task = {"dataset": "d", "task": "linear_probe", "metrics": {"lp_acc1": 0.5}}
        return task | {"model": model, "step": step, "train_data": "all"} | more

    series = [result("a", x) for x in (1, 2, 1, 2, 3)]
    assert [x.settings for x in compare(series)[0].rows] == ["", "", "#2", "#2", "#2"]
    rows = compare([result("a", 1), result("b", 1, train_data="few")])[0].rows
    assert [x.settings for x in rows] == ["train_dataset=all", "train_dataset=few"]


def test_a_launched_sweep_that_loses_workers_gives_one_processs_table(
    trained, backbone, data, tmp_path, capsys, monkeypatch
):
    require("horovod")
    monkeypatch.chdir(tmp_path)
    words = ["probe", "--model", backbone, trained, "--checkpoints", "all", "--shots", 1, 4]
    words += [
        "--seeds",
        0,
        1,
        2,
        "--train-data",
        data / "pictures",
        "--test-data",
        data / "pictures",
    ]
    words += ["--batch-size", 8]
    command(*words, "--output", "alone.json", "--csv", "alone.csv", "--feature-cache-gb", 0)
    table = capsys.readouterr().out
    faults = Faults(
        tmp_path / "faults",
        fault("hvdclip.models.open_clip.towers:ImageTower.encode", rank=0, call=3),
        fault("hvdclip.evaluation.probe.task:Probe._save", rank=0, call=3, after=0),
    )
    words += ["--output", "job.json", "--csv", "job.csv"]
    env = faults.env | {"HVDCLIP_CACHE": tmp_path / "cache"}
    output = run(*HVDCLIP, "launch", "-np", 3, "--", *words, env=env)
    assert not faults.unfired() and len(table.splitlines()) == 8 and table in output
    assert (tmp_path / "job.csv").read_text() == (tmp_path / "alone.csv").read_text()
    for result in read_result(tmp_path / "job.json")["results"]:
        assert len(hvdclip.load_head(result["head_file"]).classes) == 6


def test_a_suites_entries_name_their_own_models(model, trained, backbone, data, tmp_path, calls):
    probe = {"task": "probe", "train-data": str(data / "train.csv"), "strength": 1}
    probe |= {"test-data": str(data / "test.csv")}
    zeroshot = {"task": "zeroshot", "data": str(data / "test.csv")}
    zeroshot |= {"templates": str(templates := tmp_path / "templates.txt")}
    entries = [zeroshot, probe | {"model": [backbone, model]}, probe | {"shots": [1, 2]}]
    (suite := tmp_path / "suite.yaml").write_text(json.dumps(entries))
    flags = {"model": trained, "checkpoints": [5], "suite": suite, "output": tmp_path / "out.json"}
    templates.write_text("a {c}\n")
    results = hvdclip.evaluate(**flags)["results"]
    assert [(x["model"], x.get("step"), x.get("shots")) for x in results] == [
        (str(trained), 5, None),
        (backbone, None, None),
        (model, None, None),
        (str(trained), 5, 1),
        (str(trained), 5, 2),
    ]
    calls(), templates.write_text("the {c}\n")
    again = hvdclip.evaluate(**flags)["results"]
    assert again[0]["templates"] == ["the {c}"] and again[1:] == results[1:] and calls() == (0, 0)
    for changes, message in [
        ({"model": [trained, backbone]}, "entry 1: .*no text tower"),
        ({"model": None, "checkpoints": None}, "entry 1: --model is required"),
        ({"checkpoints": [7]}, "no checkpoint of step 7. Choose among 5, 10"),
        ({"checkpoints": "best"}, "no best checkpoint"),
        ({"model": model}, "--checkpoints needs a run"),
        ({"csv": data / "test.csv"}, "holds something else"),
    ]:
        with pytest.raises(UserError, match=message):
            hvdclip.evaluate(**flags | changes)
    assert calls() == (0, 0)


def test_folds_equal_probes_on_their_parts(model, data, tmp_path):
    header, *rows = rows_of(data / "train.csv")
    header, rows = [*header, "fold"], [[*x, 1 + n // 34] for n, x in enumerate(rows)]
    table, parts = write_table(tmp_path / "folds.csv", [header, *rows]), []
    for fold in (1, 2, 3):
        split = {
            f"{x}_data": write_table(
                tmp_path / f"{x}{fold}.csv",
                [header, *(row for row in rows if (row[3] == fold) == (x == "test"))],
            )
            for x in ("train", "test")
        }
        parts.append(hvdclip.probe(model=model, **split, strength=1, precision="fp64")["metrics"])
    flags = {"model": model, "strength": 1, "precision": "fp64"}
    result = hvdclip.probe(**flags, train_data=table, output=tmp_path / "folds.json")
    assert [x["fold"] for x in result["runs"]] == ["1", "2", "3"] and result["samples"] == 101
    assert [x["metrics"] for x in result["runs"]] == [pytest.approx(x) for x in parts]
    assert result["metrics"]["lp_acc1"] == pytest.approx(np.mean([x["lp_acc1"] for x in parts]))
    assert "folds" in result["confidence_interval"]["method"] and "head_file" not in result
    rows[7][3] = ""
    for train, folds, message in [
        (data / "train.csv", None, "give --test-data, or --folds"),
        (data / "pictures", "fold", "a table's column"),
        (table, "label", "a table's column"),
        (table, "fould", "--folds fould: .*fould"),
        (write_table(tmp_path / "gap.csv", [header, *rows]), "fold", "9: the fold is empty"),
    ]:
        with pytest.raises(UserError, match=message):
            hvdclip.probe(**flags, train_data=train, folds=folds)


@pytest.mark.parametrize("k", [1, 20])
def test_the_k_nn_score_is_scikit_learns(tmp_path, k, monkeypatch):
    monkeypatch.setattr("hvdclip.evaluation.probe.neighbours._REFERENCES_AT_ONCE", 16)
    monkeypatch.setattr("hvdclip.evaluation.probe.neighbours._QUERIES_AT_ONCE", 64)
    torch.manual_seed(0)
    labels = torch.randint(5, (500,))
    vectors = ((torch.randn(500, 8) + torch.eye(8)[labels]) * torch.rand(500, 1)).numpy()
    arrays = {"X_train": vectors[:200], "y_train": labels[:200], "X_test": vectors[200:]}
    np.savez(file := tmp_path / "all.npz", **arrays, y_test=labels[200:])
    peer = KNeighborsClassifier(k, metric="cosine", weights=lambda x: np.exp((1 - x) / 0.07))
    wanted = peer.fit(vectors[:200], labels[:200]).score(vectors[200:], labels[200:])
    assert hvdclip.probe(train_data=file, test_data=file, knn=k)["metrics"]["knn_acc1"] == wanted


def test_the_report_and_the_csv_file_keep_names_as_text(trained, tables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "=HYPERLINK(1)<script>$\\frac"
    shutil.copytree(trained, name)
    sweep = {"model": name, "checkpoints": "all", "shots": [1, 4], "name": "@pets"}
    results = hvdclip.probe(**sweep, **tables, strength=1, output="a.json", csv="a.csv")["results"]
    command("report", "a.json", "--output", "b.csv")
    text = (tmp_path / "a.csv").read_text()
    assert text == (tmp_path / "b.csv").read_text()
    for row, result in zip(csv.DictReader(text.splitlines()), results, strict=True):
        assert (row["model"], row["dataset"]) == (f"'{name}", "'@pets")
        assert float(row["lp_acc1"]) == result["metrics"]["lp_acc1"]
        assert float(row["knn_acc1_low"]) == result["knn_confidence_interval"]["low"]
    command("report", "a.json", SAMPLES / "result.json", trained, "--output", "a.html")
    page = (tmp_path / "a.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "0.3396" in page
    assert "lp_acc1 by shots" in page and "knn_acc1 by step, 4-shot" in page
    for content in ("[]", "{", json.dumps(results[0] | {"metrics": {"lp_acc1": "high"}})):
        (tmp_path / "bad.json").write_text(content)
        with pytest.raises(UserError, match=r"bad\.json .*damaged"):
            command("report", "bad.json")
