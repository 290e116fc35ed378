"""The same bits with any workers, through any fault, and a worker that computes wrong numbers."""

import json
import sys

import pytest

from hvdclip.cli.main import main
from hvdclip.errors import JobStop
from hvdclip.runs.checkpoints import read_weights
from hvdclip.runs.status import describe_status, read_status
from tests.bitwise import kinds
from tests.bitwise.runs import BITWISE, assert_same_bits
from tests.datasets import write_model
from tests.faults import Faults, fault
from tests.jobs import HVDCLIP, horovodrun, require, run
from tests.multitask.corpus import write_coca
from tests.runs import last_checkpoint, records, steps_done, worker_pids
from tests.text.encoders import write_encoder, write_tables
from tests.training.test_promise import sizes
from tests.training.test_step import RESNET

STEP = "hvdclip.training.step:Step.step"
SUM = "hvdclip.distributed.horovod.group:HorovodGroup.sum_in_place"


def test_every_kind_of_run_on_one_worker_and_on_three(training, tmp_path):
    """The one keeps a single graph, and the three keep all. One of them often has no rows."""
    pairs = {"model": training.model, "train_data": str(training.data)}
    text = {"model": f"hf:{write_encoder(tmp_path / 'encoder')}"}
    text["train_data"] = str(write_tables(tmp_path)["ragged"])
    flags = {
        "amp": pairs | {"precision": "amp", "batch_size": 10},
        "siglip": pairs | {"siglip": True, "mask_duplicates": True, "precision": "fp64"},
        "infonce": text | {"matryoshka_dims": [4], "lora_rank": 2, "ema_decay": 0.9},
        "coca": pairs | {"model": write_coca(tmp_path / "coca"), "precision": "amp_bf16"},
        "resnet": pairs | {"model": write_model(tmp_path / "resnet", vision=RESNET)},
    }
    flags["resnet"] |= {"grad_checkpointing": True}
    usual = {"bitwise": True, "global_batch_size": 20, "batch_size": 6, "steps": 6, "warmup": 0}
    usual |= {"check_every_steps": 3, "report_to": "none", "lr": 1e-3, "workers": 0}
    flags = {name: usual | x for name, x in flags.items()}
    (plan := tmp_path / "kinds.json").write_text(json.dumps(flags))
    run(*horovodrun(3), sys.executable, "-m", kinds.__name__, plan, tmp_path / "three")
    kinds.train_all(flags, tmp_path / "one", graph_memory_mb=0)
    for name in [*flags, "own"]:
        assert sizes(tmp_path / "three" / name) == [3], name
        assert_same_bits(tmp_path / "three" / name, tmp_path / "one" / name)
    assert records(tmp_path / "one/amp")[0]["grad_scale"] < 2**16, "it must have overflowed"
    assert records(tmp_path / "one/own", "events", "bad_sample")
    weights = read_weights(last_checkpoint(tmp_path / "three/resnet"))
    assert weights["visual.bn1.num_batches_tracked"] == 6
    assert weights["visual.bn1.running_mean"].abs().min() > 0


def test_kills_joins_a_lack_of_memory_and_a_resume_under_mpi(training, tmp_path):
    require("horovod")
    plan = [
        fault(SUM, rank=0, step=4),
        fault("update", rank=1, step=8, after=0),
        fault("encode", "run_out_of_memory", rank=0, step=12, after=1, call=2),
    ]
    faults = Faults(tmp_path / "faults", *plan, full_size=3, full_until=16)
    words = training.words(folder := tmp_path / "run", *BITWISE, precision="amp_bf16")
    output = run(*HVDCLIP, "launch", "-np", 3, "--", *words, "--stop-at-step", 20, env=faults.env)
    assert not faults.unfired() and len(records(folder, "events", "recovered")) == 2
    assert len(set().union(*({x["pid"] for x in y} for y in groups(folder)))) == 5
    assert "keeps at most" in output
    run(*horovodrun(2, "mpi"), *HVDCLIP, *words, fresh=True)
    assert sizes(folder)[-2:] == [3, 2]
    assert_same_bits(folder, training.reference("amp_bf16", *BITWISE))


def groups(folder):
    return [x["workers"] for x in records(folder, "events", "workers")]


def test_a_faulty_worker_is_removed_and_a_replay_finds_its_first_step(training, tmp_path):
    require("horovod")
    faults = Faults(tmp_path / "faults", fault(STEP, "miscompute", rank=0, step=8))
    words = training.words(folder := tmp_path / "run", *BITWISE, "--stop-at-step", 14)
    words += ["--precision", "fp32", "--save-every-steps", "9"]
    output = run(*HVDCLIP, "launch", "-np", 3, "--", *words, env=faults.env)
    assert not faults.unfired()
    (found,) = records(folder, "events", "wrong_arithmetic")
    assert (found["step"], found["checked_step"], found["undecided"]) == (9, 5, False)
    assert found["workers"] == groups(folder)[0][:1]
    assert worker_pids(folder) == [x["pid"] for x in groups(folder)[0][1:]], "none replaces it"
    assert [x["world_size"] for x in records(folder)] == [3] * 9 + [2] * 5
    assert "at step 10, rank 0 (host" in output and "--step 9 --from-step 5`" in output
    assert "1 check(s) found wrong numbers" in describe_status(read_status(folder))
    with pytest.raises(JobStop, match="step 8 is the first that differs") as stop:
        main(["replay", str(folder), "--step", "9", "--from-step", "5"])
    assert stop.value.exit_code == 1
    # The step of the check was redone without it.
    output = run(*horovodrun(2), *HVDCLIP, "replay", folder, "--step", 14)
    assert output.count("Steps 10 to 14 have the bits") == 1


def test_a_job_of_fixed_size_names_a_worker_that_computes_nan_and_stops(training, tmp_path):
    """Between two regular checks, and where a NaN would otherwise lower the loss scale."""
    faults = Faults(tmp_path / "faults", fault(STEP, "compute_nan", rank=2, step=3))
    flags = *BITWISE, "--steps", 4
    words = training.words(folder := tmp_path / "run", *flags, precision="amp")
    output = run(*horovodrun(3), *HVDCLIP, *words, env=faults.env, code=1)
    assert not faults.unfired() and "at step 3, rank 2 (host" in output
    assert "Step 2 is saved" in output
    assert_same_bits(
        training.here(folder, *flags, precision="amp"), training.reference("amp", *flags)
    )


def test_two_workers_cannot_decide_and_stop(training, tmp_path):
    faults = Faults(tmp_path / "faults", fault(STEP, "miscompute", rank=1, step=5))
    words = training.words(folder := tmp_path / "run", *BITWISE, precision="amp_bf16")
    output = run(*HVDCLIP, "launch", "-np", 2, "--", *words, env=faults.env, code=3)
    assert not faults.unfired() and "It takes three workers" in output
    assert steps_done(folder) == 4 and last_checkpoint(folder).name == "step_00000004"
    assert records(folder, "events", "wrong_arithmetic")[0]["undecided"]
    training.here(folder, *BITWISE, precision="amp_bf16")
    assert_same_bits(folder, training.reference("amp_bf16", *BITWISE))
