import json
import shlex
import shutil
import signal
from pathlib import Path

import open_clip
import pytest
import torch
from safetensors.torch import load_file

from hvdclip.cli.main import main
from hvdclip.errors import JobStop, UserError
from hvdclip.runs import checkpoints, lease
from hvdclip.runs.records import Journal, reconcile
from tests.datasets import write_pairs
from tests.faults import Faults, fault
from tests.jobs import HVDCLIP, Job, require, run
from tests.runs import assert_one_curve, assert_same_run, last_checkpoint, records, steps_done


def saved(folder):
    return [int(x.name[5:]) for x in sorted(folder.glob("checkpoints/step_????????"))]


def test_the_folder_holds_what_users_rely_on(training, tmp_path, capsys):
    folder = training.reference()
    wanted = "step epoch loss grad_norm lr logit_scale samples batch_digest world_size time"
    assert set(wanted.split()) <= records(folder)[0].keys()
    assert [x["event"] for x in records(folder, "events")] == ["workers", "checkpoint", "finished"]
    assert records(folder, "events")[0]["workers"][0].keys() == {"rank", "host", "pid"}
    assert_one_curve(folder)
    weights = load_file(last_checkpoint(folder) / "model.safetensors")
    open_clip.create_model(training.model).load_state_dict(weights, strict=True)
    # config.yaml works as --config, and a flag beats it wherever it stands.
    main(["train", "--logs", str(tmp_path), "--config", str(folder / "config.yaml")])
    assert_same_run(tmp_path / folder.name, folder)
    main(["status", str(folder)])
    assert "step 30 of 30" in capsys.readouterr().out


def test_a_finished_run_is_left_as_it_is(training):
    folder = training.reference()
    before = records(folder, "events")
    training.here(folder)
    assert records(folder, "events") == before


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--save-every-steps 7 --keep-checkpoints 0", [7, 14, 21, 28, 30]),
        ("--save-frequency 2 --keep-checkpoints 3", [16, 24, 30]),
        ("--save-every-minutes 1e-9 --keep-checkpoints 0 --stop-at-step 3", [1, 2, 3]),
    ],
)
def test_checkpoints_by_steps_epochs_or_minutes(training, tmp_path, flags, expected):
    assert saved(training.here(tmp_path / "run", *flags.split())) == expected


def test_damaged_checkpoints_give_way_to_the_one_before(training, tmp_path, caplog):
    flags = ["--save-every-steps", 5, "--keep-checkpoints", 4]
    folder = training.here(tmp_path / "run", *flags, "--stop-at-step", 22)
    assert saved(folder) == [10, 15, 20, 22]
    flipped = bytearray(
        (weights := folder / "checkpoints/step_00000022/model.safetensors").read_bytes()
    )
    flipped[-5] ^= 1
    weights.write_bytes(flipped)
    (folder / "checkpoints/step_00000020/state.safetensors").unlink()
    (folder / "checkpoints/step_00000015/state.json").write_text('{"format_ver')
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 23, "lo')
    training.here(folder, *flags, "--batch-size", 9)
    assert caplog.text.count("is damaged") == 3
    assert [(x["step"], x["steps_redone"]) for x in records(folder, "events", "resumed")] == [
        (10, 12)
    ]
    assert saved(folder) == [15, 20, 25, 30]
    assert_same_run(folder, training.reference())
    assert_one_curve(folder)


def test_a_change_of_trajectory_is_refused_with_the_difference(training, tmp_path):
    data = shutil.copytree(training.data.parent, tmp_path / "moved") / "pairs.csv"
    folder = training.here(tmp_path / "run", "--stop-at-step", 6)
    for flags, words in [
        (["--lr", 1e-3], "--lr was 0.0005, and is 0.001"),
        (["--seed", 4], "--seed was 0, and is 4"),
        (["--global-batch-size", 40], "--global-batch-size was 50, and is 40"),
        (["--steps", 40], "the step count was 30, and is 40"),
        (["--train-data", write_pairs(tmp_path / "other", 100)], "the data has changed"),
    ]:
        with pytest.raises(UserError, match=words):
            training.here(folder, *flags)
    assert_same_run(training.here(folder, "--train-data", data), training.reference())


def test_a_constant_rate_lets_a_run_grow_and_a_checkpoint_branch(training, tmp_path):
    constant = ("--lr-scheduler", "const")
    folder = training.here(tmp_path / "run", *constant, "--steps", 8)
    training.here(folder, *constant, "--steps", 12)
    whole = training.reference("fp64", *constant, "--steps", 12)
    assert [x["loss"] for x in records(folder)] == [x["loss"] for x in records(whole)]
    branch = (*constant, "--steps", 12, "--resume", folder / "checkpoints/step_00000008")
    with pytest.raises(UserError, match="would discard"):
        training.here(folder, *branch)
    branched = training.here(tmp_path / "branch", *branch)
    assert [x["loss"] for x in records(branched)] == [x["loss"] for x in records(whole)[8:]]


def test_a_non_finite_loss_stops_with_the_last_good_state(training, tmp_path):
    with pytest.raises(JobStop, match=r"Step \d+ is saved") as stop:
        training.here(tmp_path / "run", "--lr", 1e30, "--warmup", 0, precision="fp32")
    assert stop.value.exit_code == 3
    assert saved(tmp_path / "run") == [steps_done(tmp_path / "run")] == [1]
    weights = load_file(last_checkpoint(tmp_path / "run") / "model.safetensors")
    assert all(x.isfinite().all() for x in weights.values())


def test_bfloat16_follows_float32(training):
    losses = [[x["loss"] for x in records(training.reference(p))] for p in ("amp_bf16", "fp32")]
    assert losses[0] == pytest.approx(losses[1], rel=0.03) and losses[0] != losses[1]


def test_two_jobs_cannot_write_one_folder_and_ctrl_c_saves(training, tmp_path, capsys):
    folder, gate = tmp_path / "run", tmp_path / "gate"
    faults = Faults(tmp_path / "faults", fault("update", gate, step=5))
    with Job(*HVDCLIP, *training.words(folder), env=faults.env, fresh=True) as job:
        job.wait_until(lambda: faults.fired(0))
        with pytest.raises(UserError, match=f"another job is writing .* pid {job.process.pid}"):
            training.here(folder)
        main(["status", str(folder), "--json"])
        assert json.loads(capsys.readouterr().out)["state"] == "running"
        job.process.send_signal(signal.SIGINT)
        gate.touch()
        assert "Traceback" not in job.finish(143)
    assert saved(folder) == [5]
    assert_same_run(training.here(folder), training.reference())


def test_a_lease_fences_its_predecessor_and_lapses_without_renewal(tmp_path, monkeypatch):
    elsewhere = [lease.describe_this_process() | {"namespace": "another host"}]
    first = lease.Lease(tmp_path, "job", lease.take(tmp_path, "job", elsewhere), renews=False)
    first.check()
    second = lease.Lease(tmp_path, "job", lease.take(tmp_path, "job", elsewhere), renews=True)
    with pytest.raises(lease.Superseded):
        first.check()
    with pytest.raises(UserError, match="another job"):
        lease.take(tmp_path, "other", elsewhere)
    second.drop()
    monkeypatch.setattr(lease, "_LAPSE_SECONDS", 0.5)
    assert lease.take(tmp_path, "other", elsewhere) == 3


def test_records_are_cut_and_filled_to_match_the_journal(tmp_path):
    journal = Journal()
    for step in range(1, 5001):
        journal.add("metrics", {"step": step})
    for written in (4990, 5000, 9000):
        lines = "".join(json.dumps({"step": step}) + "\n" for step in range(1, written + 1))
        (tmp_path / "metrics.jsonl").write_text(lines + '{"ste')
        reconcile(tmp_path, "metrics", journal)
        assert [x["step"] for x in records(tmp_path)] == list(range(1, 5001))


def test_a_full_disk_leaves_the_last_checkpoint_whole(training, tmp_path):
    require("unshare")
    size = sum(x.stat().st_size for x in last_checkpoint(training.reference()).rglob("*"))
    (disk := tmp_path / "disk").mkdir()
    train = shlex.join([*HVDCLIP, *training.words(disk / "run", "--save-every-steps", 10)])
    script = f"mount -t tmpfs -o size={size * 3 // 2} none {disk} && {train}; code=$?"
    script += f"; cp -r {disk}/run {tmp_path}; exit $code"
    output = run("unshare", "-rm", "sh", "-c", script, code=3, fresh=True)
    assert "No space left on device" in output and "Traceback" not in output
    assert [x.name for x in (tmp_path / "run/checkpoints").iterdir()] == ["step_00000010"]
    assert_same_run(training.here(tmp_path / "run"), training.reference())


def test_a_stored_run_of_format_1_opens_and_continues(tmp_path, monkeypatch):
    sample = Path(__file__).parents[1] / "samples/run_v1"
    monkeypatch.chdir(shutil.copytree(sample, tmp_path / "sample"))
    folder = Path("logs/run")
    assert main(["train", "--config", "logs/run/config.yaml", "--stop-at-step", "4"]) == 0
    expected = json.loads(Path("unbroken.json").read_text())
    assert [x["step"] for x in records(folder, "events", "resumed")] == [2]
    assert [x["batch_digest"] for x in records(folder)] == expected["batch_digest"]
    assert [x["loss"] for x in records(folder)] == pytest.approx(expected["loss"], rel=1e-4)
    assert isinstance(
        checkpoints.read_weights(last_checkpoint(folder))["logit_scale"], torch.Tensor
    )
    manifest = last_checkpoint(folder) / "state.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 3}))
    with pytest.raises(UserError, match="Upgrade hvdclip"):
        main(["train", "--config", "logs/run/config.yaml"])
