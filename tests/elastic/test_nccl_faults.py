"""What a death does under NCCL, brought about on real CPU workers."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.faults import Faults, fault
from tests.jobs import HVDCLIP, Job, elastic_horovodrun, require, run
from tests.runs import assert_same_run, records, weight_distance, worker_pids

SHORT = ("--steps", 12, "--warmup", 2)


def differs(folder, reference):
    assert [x["step"] for x in records(folder)] == [x["step"] for x in records(reference)]
    return weight_distance(folder, reference) > 1e-7


@pytest.mark.parametrize("without", [[], ["hvdclip.distributed.horovod.group:confirm"]], ids=len)
def test_a_sum_that_comes_back_unreduced_is_not_applied(training, tmp_path, without):
    # As on a GPU, no embedding table has a collective of its own after the gradients'.
    folder, flags = tmp_path / "run", (*SHORT, "--lock-text")
    plan = [fault("encode", "lose_the_sum", rank=0, step=5), fault("summed", rank=1, step=5)]
    faults = Faults(tmp_path / "faults", *plan, without=without)
    run(*elastic_horovodrun(2), *HVDCLIP, *training.words(folder, *flags), env=faults.env)
    assert not faults.unfired() and (faults.folder / "unreduced").exists()
    reference = training.reference("fp64", *flags)
    if without:
        assert differs(folder, reference)
    else:
        assert_same_run(folder, reference)
        assert [x["steps_redone"] for x in records(folder, "events", "recovered")] == [1]


def test_a_worker_that_differs_is_outvoted_and_a_tie_goes_back(training, tmp_path):
    folder = tmp_path / "run"
    faults = Faults(
        tmp_path / "faults",
        fault("encode", rank=3, step=4),
        fault("compare", "alter_weights", rank=0, after=0),
        fault("encode", rank=2, step=9),
        fault("compare", "alter_optimizer", rank=0, after=2),
    )
    words = training.words(folder, *SHORT, "--save-every-steps", 6)
    output = run(*elastic_horovodrun(4), *HVDCLIP, *words, env=faults.env)
    assert not faults.unfired()
    assert_same_run(folder, training.reference("fp64", *SHORT))
    outvoted, tied = records(folder, "events", "repaired")
    assert [x["rank"] for x in outvoted["workers"]] == [0] and not outvoted["went_back"]
    assert tied["went_back"] and tied["distance"] == pytest.approx(0.01, rel=0.02)
    assert [x["step"] for x in records(folder, "events", "resumed")] == [6]
    assert output.count("have been replaced") == output.count("Going back to saved ones") == 1
    assert "workers differed 2 time(s)" in run(*HVDCLIP, "status", folder)


@pytest.mark.parametrize("without", [[], ["hvdclip.elastic.sync:checksum"]], ids=len)
def test_altered_weights_before_any_checkpoint(training, tmp_path, without):
    folder = tmp_path / "run"
    plan = [fault("encode", rank=2, step=4), fault("compare", "alter_weights", rank=0, after=0)]
    faults = Faults(tmp_path / "faults", *plan, without=without)
    run(*elastic_horovodrun(3), *HVDCLIP, *training.words(folder, *SHORT), env=faults.env)
    assert not faults.unfired()
    reference = training.reference("fp64", *SHORT)
    if without:
        assert differs(folder, reference)
    else:
        assert_same_run(folder, reference)
        assert [x["step"] for x in records(folder, "events", "resumed")] == [0]


def test_a_worker_whose_horovod_is_blocked_exits_under_horovodrun(training, tmp_path):
    """Its operation never ends, nothing tells it of the death, and its shutdown blocks too."""
    folder = tmp_path / "run"
    faults = Faults(tmp_path / "faults", fault("encode", "block_horovod", rank=1, step=4))
    start = [*elastic_horovodrun(3), "--gloo-timeout-seconds", 3600]
    with Job(*start, *HVDCLIP, *training.words(folder, *SHORT), env=faults.env) as job:
        job.wait_until((faults.folder / "blocked").exists)
        os.kill(worker_pids(folder)[2], signal.SIGKILL)
        job.deadline = time.monotonic() + 90  # Far below the 600 s that a collective may take.
        assert "stuck in Horovod's shutdown for 10 s" in job.finish()
    assert_same_run(folder, training.reference("fp64", *SHORT))
    assert not records(folder, "events", "resumed")


def test_deaths_while_horovod_starts(training, tmp_path):
    require("horovod")
    folder = tmp_path / "run"
    faults = Faults(
        tmp_path / "faults",
        fault("connect", rank=2),  # The first start fails for the others.
        fault("encode", rank=0, step=6),
        fault("init", 3600, rank=1, after=1),  # One is stuck in the start,
        fault("init", rank=2, after=1),  # and a peer dies.
        full_size=4,
        full_until=6,
    )
    env = faults.env | {"HOROVOD_LOG_LEVEL": "info", "HVDCLIP_WATCHDOG_TIMEOUT": 3}
    words = training.words(folder, *SHORT)
    output = run(*HVDCLIP, "launch", "-np", 4, "--", *words, env=env, timeout=200)
    assert not faults.unfired()
    assert_same_run(folder, training.reference("fp64", *SHORT))
    assert "meeting again" in output and output.count("stuck in Horovod's start") >= 1
    assert not records(folder, "events", "resumed")
    assert set(re.findall(r"Horovod initialized.*", output)) == {"Horovod initialized, elastic"}


def test_an_nccl_error_in_every_group_ends_the_job():
    script = Path(__file__).with_name("broken_nccl.py")
    output = run(*elastic_horovodrun(2), sys.executable, script, code=1, timeout=120)
    assert (
        output.count("[0]<stdout>:an attempt") == 6
        and "NCCL keeps failing: ncclCommInitRank" in output
    )
