"""What may differ between the jobs of one run, and what is said about it."""

import json
import shutil

import pytest

from hvdclip.errors import UserError
from tests.datasets import write_model
from tests.jobs import run
from tests.launcher.test_launcher import launch
from tests.runs import assert_same_run, records


def test_the_model_may_move_or_go_but_not_change(training, tmp_path):
    folder, model = tmp_path / "run", write_model(tmp_path / "model")
    training.here(folder, "--model", model, "--stop-at-step", 5)
    other = write_model(tmp_path / "other", vision={"head_width": 8})
    with pytest.raises(UserError, match=f"--model was {model}, and is {other} now"):
        training.here(folder, "--model", other)
    moved = f"local-dir:{(tmp_path / 'model').rename(tmp_path / 'moved')}"
    training.here(folder, "--model", moved, "--stop-at-step", 10)
    shutil.rmtree(tmp_path / "moved")
    assert_same_run(training.here(folder, "--model", moved), training.reference())


def test_a_run_whose_only_checkpoint_is_damaged_starts_from_its_first_weights(training, tmp_path):
    folder = training.here(tmp_path / "run", "--stop-at-step", 5)
    (folder / "checkpoints/step_00000005/state.safetensors").write_bytes(b"")
    assert_same_run(training.here(folder), training.reference())


def test_other_libraries_and_lost_records_are_warned_of(training, tmp_path, caplog):
    flags = "--steps", 50, "--global-batch-size", 4
    folder = training.here(tmp_path / "run", *flags, "--stop-at-step", 44)
    training.here(folder, *flags, "--stop-at-step", 45)
    assert not [x for x in caplog.records if x.levelname == "WARNING"]
    identity = json.loads((folder / "run.json").read_text())
    pillow, identity["libraries"]["pillow"] = identity["libraries"]["pillow"], "9.0"
    (folder / "run.json").write_text(json.dumps(identity))
    lines = (folder / "metrics.jsonl").read_text().splitlines(keepends=True)
    (folder / "metrics.jsonl").write_text("".join(lines[:4]) + lines[4][:20])
    training.here(folder, *flags)
    assert f"different libraries: pillow 9.0 and {pillow}." in caplog.text
    assert "has lost its lines for steps 5 to 12" in caplog.text
    assert [x["step"] for x in records(folder)] == [1, 2, 3, 4, *range(13, 51)]


def test_a_new_best_metric_is_not_compared_with_the_old_ones_value(training, tmp_path):
    folder = tmp_path / "run"
    flags = "--val-data", training.data, "--eval-by-steps", "--val-frequency", 2, "--best-metric"
    training.here(folder, *flags, "image_to_text_R@1", "--stop-at-step", 5)
    training.here(folder, *flags, "val_loss", "--stop-at-step", 8)
    results = {x["step"]: x["metrics"] for x in records(folder, "results")}
    assert results[2]["image_to_text_R@1"] < 1 < results[8]["val_loss"] < results[6]["val_loss"]
    assert (folder / "checkpoints/best").resolve().name == "step_00000008"


def test_a_refused_job_leaves_no_folder_and_advises_one_that_exists(training, tmp_path):
    checkpoint = training.reference() / "checkpoints/step_00000030"
    branch = "--resume", checkpoint, "--lr", 1
    with pytest.raises(UserError, match=f"--lr was .* --model {checkpoint} with a new --name"):
        training.here(tmp_path / "branch", *branch)
    with pytest.raises(UserError, match="230"):
        training.here(tmp_path / "new", "--global-batch-size", 1000)
    run(*launch("-np", 1), *training.words(tmp_path / "launched", *branch), code=2)
    assert not list(tmp_path.iterdir())
