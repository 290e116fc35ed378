"""The defaults of a new run on the device, and runs that do not fit in its memory."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from hvdclip.training.prefetcher import PrefetchBudget
from hvdclip.training.trainer import Trainer
from tests.api import parts
from tests.evaluation.labelled import command
from tests.faults import Faults, fault
from tests.gpu import device
from tests.jobs import HVDCLIP, horovodrun, require, run
from tests.releases.test_releases import RELEASES
from tests.runs import assert_same_run, records

ON_A_GPU = device.NAME == "cuda"


def arithmetic_of(folder, lines):
    """The precision of each command's steps, and whether TF32 is on in them and after them."""
    os.chdir(folder)
    found, commit, matmul = [], Trainer._commit, torch.backends.cuda.matmul

    def noting(trainer, *arguments):
        found[-1] = [trainer.train_step.compute.precision, matmul.allow_tf32]
        commit(trainer, *arguments)

    with mock.patch.object(Trainer, "_commit", noting):
        for words in lines:
            found.append(None)
            command(*words)
            found[-1].append(matmul.allow_tf32)
    return found


def test_only_a_new_run_takes_the_defaults_of_the_device(training, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASES[0], tmp_path / "sample"))
    old = ["train", *json.loads(Path("runs.json").read_text())["image"].split()]
    old += ["--logs", "begun/image", "--stop-at-step", 3]
    new = ["train", "--model", training.model, "--train-data", training.data, "--steps", 4]
    new += ["--global-batch-size", 8, "--logs", tmp_path, "--name"]
    rest = ["--report-to", "none", "--workers", 0, "--device"]
    command(*new, "from-cpu", "--stop-at-step", 1, *rest, "cpu")
    lines = [old, [*new, "from-cpu"], [*new, "plain", "--no-tf32", "--precision", "fp32"]]
    lines = [[*x, *rest, device.NAME] for x in [*lines, [*new, "new", "--stop-at-step", 1]]]
    found = device.call(arithmetic_of, Path.cwd(), [*lines, [*new, "new", *rest, "cpu"]])
    has_bf16 = device.SIMULATED or (ON_A_GPU and torch.cuda.get_device_capability() >= (8, 0))
    default = "amp_bf16" if has_bf16 else "fp32"
    wanted = [("fp32", False), ("fp32", ON_A_GPU), ("fp32", False), (default, ON_A_GPU)]
    assert found == [[*x, False] for x in [*wanted, (default, False)]]


def test_one_worker_runs_out_in_the_backward_pass(training, tmp_path):
    require("horovod")
    flags = "--report-to", "none", "--steps", 4, "--warmup", 1, "--workers", 0
    folder = tmp_path / "run"
    # The simulated device sends its gradients only after the backward pass.
    place = (
        "hvdclip.training.gradient_cache:GradientCache._backward"
        if device.SIMULATED
        else "backward"
    )
    faults = Faults(tmp_path / "faults", fault(place, "run_out_of_memory", rank=1, step=2))
    env = device.ENV | faults.env
    if device.KIND != "cuda" or torch.cuda.device_count() < 2:
        env |= {"HVDCLIP_SHARE_GPU": "gloo"}
    words = training.words(folder, *flags, "--device", device.NAME, "--batch-size", 20)
    run(*horovodrun(2), *HVDCLIP, *words, env=env, **device.JOB)
    assert not faults.unfired()
    assert [x["batch_size"] for x in records(folder, "events", "out_of_memory")] == [10]
    on = "cpu" if device.SIMULATED else device.NAME
    assert_same_run(folder, training.reference("fp64", *flags, "--device", on))


def train_within_no_budget(logs, on):
    """Nothing may be held on the device either, so most micro-batches are loaded twice."""
    with mock.patch.object(PrefetchBudget, "on", lambda *_: PrefetchBudget(0, 0)):
        parts.train(logs, device=on, name="twice", batch_size=2, workers=1)
    parts.train(logs, device=on, name="auto", batch_size="auto", workers=1)


def test_loading_twice_and_finding_the_batch_size(tmp_path):
    reference = parts.train(tmp_path, device="cpu").path
    device.call(train_within_no_budget, tmp_path, device.NAME)
    assert_same_run(tmp_path / "twice", reference)
    assert_same_run(tmp_path / "auto", reference)


class Wide(parts.Towers):
    """Its graph takes a few MB for each sample."""

    def forward(self, x, y, is_rare):
        a, b = super().forward(x, y, is_rare)
        return nn.functional.tanh(a[..., None].repeat(1, 1, 1 << 15)).mean(2), b


def train_on_a_small_card(logs, name, megabytes, batch_size):
    size = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, (megabytes << 20) / size))
    flags = {"global_batch_size": 512, "batch_size": batch_size, "steps": 3, "workers": 0}
    parts.train(logs, Wide(), parts.Pairs(512), name=name, device="cuda", **flags)


@pytest.mark.skipif(device.KIND != "cuda", reason="it needs CUDA's own allocator")
def test_a_small_card_gives_the_same_run(tmp_path):
    for flags in [("roomy", 1 << 20, 512), ("halved", 600, 512), ("auto", 600, "auto")]:
        device.call(train_on_a_small_card, tmp_path, *flags)
        assert_same_run(tmp_path / flags[0], tmp_path / "roomy")
    assert records(tmp_path / "halved", "events", "out_of_memory")
