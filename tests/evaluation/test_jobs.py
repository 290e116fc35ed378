"""Evaluation under Horovod, with real deaths, and inside training."""

import json
import sys
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from hvdclip.errors import UserError
from hvdclip.runs.layout import read_records
from tests.datasets import write_model
from tests.evaluation.labelled import command, read_result
from tests.faults import Faults, fault
from tests.jobs import HOROVODRUN, HVDCLIP, Job, elastic_horovodrun, horovodrun, require, run

SUITE = """
tasks:
  - {task: zeroshot, data: test.csv, templates: templates.txt}
  - {task: retrieval, data: captions.csv}
  - {task: "tests.evaluation.labelled:alignment", data: test.csv}
  - {task: probe, train-data: train.csv, test-data: test.csv}
  - task: probe
    train-data: train_tags.csv
    test-data: test_tags.csv
    epochs: 5
    finetune-epochs: 2
    finetune-lr: 1e-3
    global-batch-size: 20
  - {task: retrieval, data: beir}
"""


@pytest.fixture(scope="module")
def suite(model, data, tmp_path_factory):
    """The command, and its results in one process."""
    folder = tmp_path_factory.mktemp("suite")
    (folder / "suite.yaml").write_text(SUITE)
    words = ["eval", "--model", model, "--suite", folder / "suite.yaml"]
    words += ["--batch-size", 7, "--precision", "fp64"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(data)
        command(*words, "--output", folder / "out.json")
    return words, folder


def assert_same_results(folder, wanted_folder):
    got, wanted = (read_result(x / "out.json")["results"] for x in (folder, wanted_folder))
    assert len(got) == 6
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours["metrics"] == theirs["metrics"] and ours["samples"] == 53
        assert ours["details"] == theirs["details"] and ours.get("runs") == theirs.get("runs")
    for name in ("out.4.head", "out.5.head", "out.5.tower"):
        tensors = [load_file(x / f"{name}.safetensors") for x in (folder, wanted_folder)]
        torch.testing.assert_close(*tensors, atol=1e-8, rtol=0)


@pytest.mark.parametrize(("workers", "controller"), [(2, "mpi"), (3, "gloo")])
def test_a_suite_gives_the_same_at_any_worker_count(suite, data, tmp_path, workers, controller):
    words = [
        *horovodrun(workers, controller),
        *HVDCLIP,
        *suite[0],
        "--output",
        tmp_path / "out.json",
    ]
    output = run(*words, cwd=data, env={"HVDCLIP_CACHE": tmp_path / "cache"})
    assert output.count("mean_cosine") == 1
    assert_same_results(tmp_path, suite[1])


def test_a_suite_gives_the_same_through_deaths_in_extraction_and_fine_tuning(suite, data, tmp_path):
    faults = Faults(
        tmp_path / "faults",
        fault("hvdclip.models.open_clip.towers:ImageTower.encode", rank=0, call=2),
        fault("synchronize", rank=0, call=100, after=0),
        fault("compare", "alter_weights", rank=0, call=2, after=1),  # The job's sync comes first.
    )
    words = [*elastic_horovodrun(4), *HVDCLIP, *suite[0], "--output", tmp_path / "out.json"]
    output = run(*words, cwd=data, env=faults.env | {"HVDCLIP_CACHE": tmp_path / "cache"})
    assert not faults.unfired() and "Going back to saved ones" in output
    assert_same_results(tmp_path, suite[1])


def test_shared_work_loses_only_an_unfinished_piece_and_takes_in_a_joiner(tmp_path):
    require("horovod")
    hosts, discover = tmp_path / "hosts", tmp_path / "discover"
    hosts.write_text("localhost:1\n127.0.0.1:1\n")
    discover.write_text(f"#!/bin/sh\ncat '{hosts}'\n")
    discover.chmod(0o700)
    words = [*HOROVODRUN, "-np", 2, "--min-np", 1, "--max-np", 3, "--network-interface", "lo"]
    words += ["--host-discovery-script", discover, sys.executable, "-m", "tests.evaluation.sharer"]
    with Job(*words, tmp_path, timeout=120) as job:
        job.wait_until((tmp_path / "killed").exists, "the kill")
        with hosts.open("a") as file:
            file.write("127.1:1\n")
        output = job.finish()
    assert output.count("the results are whole") == 2
    begun = [line.split() for line in (tmp_path / "begun").read_text().splitlines()]
    assert Counter(piece for piece, _ in begun) == Counter(map(str, [*range(13), 4]))
    assert len({worker for _, worker in begun}) == 3


def test_evaluation_during_training_is_recorded_and_leaves_the_weights_alone(data, tmp_path):
    model = write_model(tmp_path / "model", vision={"patch_dropout": 0.25})
    words = ["train", "--model", model, "--train-data", data / "train.csv", "--logs", tmp_path]
    words += ["--global-batch-size", 20, "--batch-size", 10, "--fixed-micro-batches"]
    words += ["--epochs", 2, "--precision", "fp64", "--lr", 3e-3]
    evaluation = ["--val-data", data / "test.csv", "--imagenet-val", data / "pictures"]
    evaluation += ["--templates", data / "templates.txt", "--zeroshot-frequency", 2]
    evaluation += ["--probe-train-data", data / "pictures", "--eval-batch-size", 8]
    with pytest.raises(UserError, match="zeroshot_acc1"):
        command(*words, *evaluation, "--best-metric", "zeroshot_acc")
    evaluation += ["--best-metric", "val_loss"]
    command(*words, "--name", "plain")
    command(*words, *evaluation, "--name", "alone")
    command(*words, "--name", "steps", *evaluation[:2], "--eval-by-steps", "--val-frequency", 4)
    faults = Faults(tmp_path / "faults", fault("shared work", rank=0, call=2))
    run(*elastic_horovodrun(2), *HVDCLIP, *words, *evaluation, "--name", "job", env=faults.env)
    assert not faults.unfired()

    last = "checkpoints/step_00000010/model.safetensors"
    weights = {x: load_file(tmp_path / x / last) for x in ("plain", "alone", "job")}
    torch.testing.assert_close(weights["alone"], weights["plain"], atol=0, rtol=0)
    torch.testing.assert_close(weights["job"], weights["plain"], atol=1e-8, rtol=0)
    alone, job, steps = (
        list(read_records(tmp_path / x, "results")) for x in ("alone", "job", "steps")
    )
    assert [x["step"] for x in steps] == [0, 4, 8, 10]
    first, last = ([(step, x) for x in ("val", "zeroshot", "probe")] for step in (0, 10))
    due = [*first, (5, "val"), (5, "probe"), *last]
    assert [(x["step"], x["name"]) for x in job] == due
    for ours, theirs in zip(job, alone, strict=True):
        assert ours["metrics"] == pytest.approx(theirs["metrics"], abs=1e-6)
    assert job[-3]["metrics"]["val_loss"] < job[3]["metrics"]["val_loss"]

    # The run folder, evaluated afterwards, gives what training recorded.
    words = ["--data", data / "test.csv", "--precision", "fp64", "--output", tmp_path / "out.json"]
    command("eval", "--model", tmp_path / "alone", "--task", "retrieval", *words)
    after = json.loads((tmp_path / "out.json").read_text())
    for name in ("image_to_text_mean_rank", "text_to_image_R@10"):
        assert after["metrics"][name] == alone[-3]["metrics"][name]
    best = [x["details"]["retrievals"]["image_to_text"]["best"][0] for x in (after, alone[-3])]
    assert best[0] == best[1]
