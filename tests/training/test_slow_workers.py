"""Real workers, of which one is slow."""

import socket
import types
from unittest import mock

import pytest
import torch

from hvdclip.config.loss import LossConfig
from hvdclip.config.training import BatchConfig, GradientConfig
from hvdclip.training.objectives.feature_loss import FeatureLossObjective
from hvdclip.training.slow_workers import SharePolicy
from tests.datasets import write_model
from tests.faults import Faults, fault
from tests.jobs import HVDCLIP, elastic_horovodrun, horovodrun, run
from tests.runs import assert_same_run, records

STEP = "hvdclip.training.step:TrainStep.step"


def train(training, tmp_path, starter, plan, *flags):
    folder, faults = tmp_path / "run", Faults(tmp_path / "faults", *plan)
    env = faults.env | {"HVDCLIP_SLOW_SECONDS": 0}
    output = run(*starter, *HVDCLIP, *training.words(folder, *flags), env=env)
    assert not faults.unfired()
    return folder, output


def rows_by_step(tmp_path):
    lines = (tmp_path / "faults/rows").read_text().splitlines()
    return [tuple(map(int, line.split())) for line in lines]


def named(folder, pid):
    events = records(folder, "events", "slow_workers")
    return [x | {"step": y["step"]} for y in events for x in y["workers"] if x["pid"] == pid]


def last_ranks_pid(folder):
    return records(folder, "events", "workers")[0]["workers"][-1]["pid"]


def test_a_slow_worker_gets_fewer_rows_and_a_kill_meanwhile_changes_nothing(training, tmp_path):
    plan = [fault(STEP, "encode_slowly", rank=2), fault("backward", rank=0, step=16)]
    folder, output = train(training, tmp_path, elastic_horovodrun(3), plan, "--batch-size", 17)
    assert_same_run(folder, training.reference())
    at_the_kill, redone = (rows for step, rows in rows_by_step(tmp_path) if step == 16)
    assert at_the_kill < 16 and redone == 25 and rows_by_step(tmp_path)[-1][1] < 25
    first, *_, last = named(folder, pid := last_ranks_pid(folder))
    assert (first["rank"], first["host"]) == (2, socket.gethostname()) and first["speed"] < 0.67
    assert first["step"] < 15 < last["step"]
    assert first["rows"] in dict(rows_by_step(tmp_path)).values()
    assert f"pid {pid}) is slow" in output


@pytest.fixture
def dropout(tmp_path):
    model = write_model(tmp_path / "model", vision={"patch_dropout": 0.5})
    return "--model", model, "--batch-size", 6, "--steps", 14


def test_a_slow_loader_gives_up_whole_micro_batches_under_dropout(training, tmp_path, dropout):
    flags, plan = (*dropout, "--fixed-micro-batches"), [fault(STEP, "load_slowly", rank=1)]
    folder, _ = train(training, tmp_path, horovodrun(2), plan, *flags)
    assert_same_run(folder, training.reference("fp64", *flags))
    first = named(folder, last_ranks_pid(folder))[0]
    assert first["rows"] in (0, 2, 8, 14) and first["step"] <= 10


def test_under_dropout_with_free_cuts_shares_stay_even(training, tmp_path, dropout):
    flags = *dropout, "--batch-size", 25, "--steps", 10
    plan = [fault(STEP, "encode_slowly", rank=1)]
    folder, output = train(training, tmp_path, horovodrun(2), plan, *flags)
    assert {rows for _, rows in rows_by_step(tmp_path)} == {25}
    assert named(folder, last_ranks_pid(folder))[0]["rows"] == 25
    assert "--fixed-micro-batches the other workers could relieve it" in output


@pytest.mark.parametrize(
    ("batch", "gradients", "loss", "reason"),
    [
        ({"balance_shares": False}, {}, (), "--no-balance-shares"),
        ({}, {"fp16_allreduce": True}, (), "--fp16-allreduce"),
        ({}, {}, ("aggregate=false",), "own rows"),
        ({}, {}, (), "batch norm"),
    ],
)
def test_what_depends_on_the_shares_keeps_them_even_with_fixed_cuts(batch, gradients, loss, reason):
    model = types.SimpleNamespace(network=torch.nn.BatchNorm1d(2), default_loss="clip")
    with mock.patch.object(FeatureLossObjective, "__abstractmethods__", set()):
        objective = FeatureLossObjective(model, LossConfig(loss_options=loss))
    policy = SharePolicy.from_config(
        BatchConfig(fixed_micro_batches=True, **batch),
        GradientConfig(**gradients),
        objective,
        depends_on_cuts=False,
    )
    assert reason in policy.why_even
