"""One run, under plain horovodrun in every way that it can be started or broken."""

import json
import signal

import pytest

from tests.datasets import write_model
from tests.faults import Faults, fault
from tests.jobs import (
    HOROVODRUN,
    HVDCLIP,
    LOCAL_HOSTS,
    Job,
    elastic_horovodrun,
    horovodrun,
    require,
    run,
)
from tests.runs import (
    TOLERANCE,
    assert_one_curve,
    assert_same_run,
    last_checkpoint,
    records,
    steps_done,
    weight_distance,
)


def sizes(folder):
    """The worker counts in the order in which they did steps."""
    found = [x["world_size"] for x in records(folder)]
    return [size for i, size in enumerate(found) if found[i - 1 : i] != [size]]


@pytest.mark.parametrize("precision", ["fp64", "fp32"])
def test_another_seed_is_another_run(training, precision):
    reference, other = training.reference(precision), training.reference(precision, "--seed", 1)
    digests = [{x["batch_digest"] for x in records(run)} for run in (reference, other)]
    assert len(digests[0]) == 30 and not digests[0] & digests[1]
    assert weight_distance(other, reference) > 0.1
    assert min(x["grad_norm"] for x in records(reference)) > 1, "clipping must bite"


def test_the_weights_move_by_far_more_than_the_tolerance(training, tmp_path):
    """Even in the last third of the run, where the learning rate is lowest."""
    for step, factor in [(1, 100), (20, 10)]:
        shorter = training.here(tmp_path / "run", "--stop-at-step", step, precision="fp32")
        assert weight_distance(shorter, training.reference("fp32")) > factor * TOLERANCE["fp32"]


@pytest.mark.parametrize(
    ("workers", "controller", "limit", "precision"),
    [(2, "mpi", 64, "fp32"), (3, "gloo", 7, "fp64")],
)
def test_fixed_size(training, tmp_path, precision, workers, controller, limit):
    folder = tmp_path / "run"
    words = training.words(folder, "--batch-size", limit, precision=precision)
    output = run(*horovodrun(workers, controller), *HVDCLIP, *words, fresh=controller == "mpi")
    assert sizes(folder) == [workers]
    assert_same_run(folder, training.reference(precision), precision)
    assert output.count("Finished step 30") == 1


def test_sigterm_on_three_and_resume_on_two(training, tmp_path):
    folder = tmp_path / "run"
    command = [*HVDCLIP, *training.words(folder)]
    slow = Faults(tmp_path / "faults", step_seconds=0.2)
    with Job(*horovodrun(3), *command, env=slow.env) as job:
        job.wait_until(lambda: steps_done(folder) >= 9)
        job.process.send_signal(signal.SIGTERM)
        assert job.finish(1).count("stopped by a signal") == 1
    stopped = steps_done(folder)
    assert stopped < 30 and last_checkpoint(folder).name == f"step_{stopped:08d}"
    run(*horovodrun(2), *command)
    assert sizes(folder) == [3, 2]
    assert_same_run(folder, training.reference())


def kill_join_kill(words, folder, scratch):
    """Three workers lose rank 0, gain a joiner, and lose another rank."""
    require("horovod")
    hosts = scratch / "hosts"
    hosts.write_text("".join(f"{host}:1\n" for host in LOCAL_HOSTS[:3]))
    plan = [fault("backward", rank=0, step=7), fault("loss", rank=1, step=17)]
    faults = Faults(scratch / "faults", *plan, full_size=3, full_until=12)
    options = ["-np", 3, "--min-np", 1, "--max-np", 3, "--network-interface", "lo"]
    options += ["--host-discovery-script", f"cat {hosts}"]
    with Job(*HOROVODRUN, *options, *HVDCLIP, *words, env=faults.env) as job:
        job.wait_until(lambda: 2 in sizes(folder))
        hosts.write_text("".join(f"{host}:1\n" for host in LOCAL_HOSTS[:4]))
        job.finish()
    assert not faults.unfired()
    assert sizes(folder) == [3, 2, 3, 2]
    recoveries = records(folder, "events", "recovered")
    assert len(recoveries) == 2 and all(x["steps_redone"] <= 1 for x in recoveries)


def test_elastic_kills_and_a_join(training, tmp_path):
    folder = tmp_path / "run"
    kill_join_kill(training.words(folder), folder, tmp_path)
    assert_same_run(folder, training.reference())
    assert_one_curve(folder)


def test_the_loss_scale_survives_kills_a_join_and_a_resume(training, tmp_path):
    folder = tmp_path / "run"
    # Two whole micro-batches among three workers leave one with an empty share.
    flags = ["--fixed-micro-batches", "--batch-size", 25]
    kill_join_kill(
        training.words(folder, *flags, "--stop-at-step", 22, precision="amp"), folder, tmp_path
    )
    training.here(folder, *flags, precision="amp")
    scales = [x["grad_scale"] for x in records(folder)]
    assert scales[0] < 2**16, "the first step must overflow and be redone"
    assert scales == sorted(scales, reverse=True)
    # A scaler that began afresh anywhere would have lost its count of steps without overflow.
    scaler = json.loads((last_checkpoint(folder) / "state.json").read_text())["scaler"]
    assert (scaler["scale"], scaler["_growth_tracker"]) == (scales[-1], scales.count(scales[-1]))
    digests = [[x["batch_digest"] for x in records(run)] for run in (folder, training.reference())]
    assert digests[0] == digests[1]
    assert weight_distance(folder, training.reference()) < 0.01


def test_dropout_agrees_under_fixed_micro_batches(training, tmp_path, caplog):
    model = ("--model", write_model(tmp_path / "model", vision={"patch_dropout": 0.5}))
    flags = (*model, "--batch-size", 12, "--fixed-micro-batches")
    folder, faults = tmp_path / "run", Faults(tmp_path / "faults", fault("encode", rank=1, step=12))
    run(*elastic_horovodrun(3), *HVDCLIP, *training.words(folder, *flags), env=faults.env)
    assert sizes(folder) == [3, 2]
    assert_same_run(folder, training.reference("fp64", *flags))
    with caplog.at_level("INFO", "hvdclip"):
        other_cuts = training.reference("fp64", *model, "--batch-size", 17)
    assert weight_distance(folder, other_cuts) > 1e-4
    assert "in distribution only" in caplog.text
