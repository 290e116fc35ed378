"""The drill passes a sound run, catches planted faults, and says where it cannot tell."""

import itertools
import json
import os
from unittest import mock

import pytest

from hvdclip.cli.drill import describe
from hvdclip.cli.main import main
from hvdclip.config.model import ModelConfig
from hvdclip.data.sampler import Sampler
from hvdclip.distributed.horovod.optimizer import GradientSum
from hvdclip.launcher.drill.fault_injector import Fault
from hvdclip.launcher.drill.orders import Start
from hvdclip.launcher.drill.runner import compare
from hvdclip.models.registry import build_model
from hvdclip.training.callbacks.duplicates import DuplicateAdvice
from hvdclip.training.step import TrainStep
from tests.jobs import job_environment, require
from tests.runs import steps_done

# As in a real run, the drill's steps are all in the warm-up.
LONG_RUN = ["--steps", 10_000, "--warmup", 1000, "--global-batch-size", 10]
FAULT_STEP = 6


@pytest.fixture(scope="module")
def drilled(training, tmp_path_factory):
    """The folder of a real drill in float32, and its exit code."""
    require("horovod")
    folder = tmp_path_factory.mktemp("drill")
    words = training.words(folder / "untouched", *LONG_RUN, precision="fp32")
    with mock.patch.dict(os.environ, job_environment({}, fresh=False)):
        return folder, main(["drill", "-np", "2", "--output", str(folder), "--", *words])


def test_a_sound_run_passes(drilled):
    folder, code = drilled
    verdict = json.loads((folder / "drill.json").read_text())
    assert verdict["holds"] and code == 0, verdict
    assert [x["fired"] for x in verdict["faults"]] == [True] * 5 and verdict["steps"] == 60
    assert verdict["noise"]["weights"] < verdict["tolerance"] < verdict["lost_update"] / 2
    assert not (folder / "untouched").exists()


def lose_the_update(update, step, parameters, norm, lr):
    """The moments still move, which makes it the harder to see."""
    update(step, parameters, norm, 0.0)


def repeat_the_batch(batch, order, epoch, epoch_step):
    return batch(order, epoch, epoch_step - 1)


def scale_the_gradient(synchronize, *arguments, **options):
    reached = synchronize(*arguments, **options)
    for parameter in reached:
        parameter.grad *= 1.005
    return reached


PLANTED = {
    "a lost update": (TrainStep, "_update", lose_the_update),
    "a repeated batch": (Sampler, "batch", repeat_the_batch),
    "a gradient off by a factor": (GradientSum, "synchronize", scale_the_gradient),
}


@pytest.mark.parametrize("planted", PLANTED)
def test_a_planted_fault_fails(drilled, training, tmp_path, planted):
    owner, name, wrong = PLANTED[planted]
    right, calls = getattr(owner, name), itertools.count()

    def once_wrong(*arguments, **options):
        if next(calls) == FAULT_STEP:
            return wrong(right, *arguments, **options)
        return right(*arguments, **options)

    with (
        mock.patch.object(owner, name, once_wrong),
        mock.patch.object(DuplicateAdvice, "begin"),  # It would ask for the first batch too.
    ):
        run = training.here(tmp_path / "run", *LONG_RUN, "--stop-at-step", 60, precision="fp32")
    assert next(calls) == 60
    start = Start.read(drilled[0] / "start.safetensors")
    verdict = compare(drilled[0] / "unbroken", run, [], start, drilled[0] / "control")
    assert not verdict.holds and "The promise FAILS" in describe(verdict)
    assert verdict.other_batches == (planted == "a repeated batch")
    if planted == "a lost update":
        assert verdict.weight_distance < 1e-2, "a fixed tolerance would have passed it"
        assert verdict.weight_distance > 2 * verdict.tolerance


def start_of(training):
    network = build_model(ModelConfig(model=training.model)).network
    return Start(dict(network.named_parameters()), depends_on_cuts=False)


def test_no_verdict_where_rounding_could_hide_a_lost_update(training, tmp_path):
    def train(name, batch_size):
        flags = [*LONG_RUN, "--stop-at-step", 20, "--batch-size", batch_size]
        return training.here(tmp_path / name, *flags, precision="amp_bf16")

    unbroken, control = train("unbroken", 10), train("control", 5)
    start = start_of(training)
    joins = [Fault("join", 2, time=1.0)]
    verdict = compare(unbroken, control, joins, start, control)
    assert not verdict.holds and "too coarse to judge" in describe(verdict)
    verdict = compare(unbroken, control, joins, start, 0.25)
    assert verdict.holds and "--tolerance 0.25, at which a lost update" in describe(verdict)


def test_other_and_missing_samples_are_counted(training, tmp_path):
    reference, start = training.reference(), start_of(training)
    assert "The promise holds" in describe(compare(reference, reference, [], start, reference))
    reseeded = training.reference("fp64", "--seed", 1)
    # A control run that differs from its first step on excuses nothing.
    other = compare(reference, reseeded, [], start, reseeded)
    assert other.fails and other.other_batches == 30 and other.tolerance == 1e-6
    short = training.here(tmp_path / "run", "--stop-at-step", 2)
    verdict = compare(reference, short, [], start, 1e-2)
    assert verdict.fails and verdict.lost_samples == 50 * (30 - steps_done(short))
