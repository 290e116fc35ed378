"""Workers that hold their tensors on the device die and join, and end as one process does."""

import importlib

import pytest
import torch

from tests.faults import Faults, fault
from tests.gpu import device
from tests.jobs import HVDCLIP, require, run
from tests.runs import assert_same_run, records

WORKERS = 3


@pytest.fixture(scope="module", params=["gloo", "nccl"])
def env(request):
    """Workers with too few GPUs share them. NCCL is not made for that, and may refuse."""
    require("horovod")
    transport = request.param
    if transport == "nccl" and device.KIND != "cuda":
        pytest.skip("NCCL needs a GPU")
    if transport == "nccl":
        assert importlib.import_module("horovod.torch").nccl_built()
    if transport == "nccl" and torch.cuda.device_count() >= WORKERS:
        return device.ENV
    env = device.ENV | {"HVDCLIP_SHARE_GPU": transport}
    if transport == "nccl":
        try:
            run(*HVDCLIP, "doctor", env=env, timeout=90, **device.JOB)
        except AssertionError as error:
            pytest.skip(f"NCCL does not work on a shared GPU: {str(error).splitlines()[-1]}")
    return env


@pytest.fixture(scope="module")
def flags():
    return "--report-to", "none", "--steps", 12, "--warmup", 2, "--workers", 0


def test_the_doctor_sums_on_the_device(env):
    output = run(*HVDCLIP, "doctor", env=env, **device.JOB)
    assert f"summed correctly on the {'CPU' if device.NAME == 'cpu' else 'GPU'}" in output


def test_kills_and_joins(training, tmp_path, env, flags, record_property):
    folder = tmp_path / "run"
    faults = Faults(
        tmp_path / "faults",
        fault("backward", rank=0, step=3),
        fault("loss", rank=1, step=6),
        fault("synchronize", rank=2, step=9),
        # In the first step of a new group, where NCCL connects.
        fault("encode", "die_soon", rank=1, after=2),
        full_size=WORKERS,
        full_until=9,
    )
    words = training.words(folder, *flags, "--device", device.NAME, "--batch-size", 10)
    launch = [*HVDCLIP, "launch", "-np", WORKERS, "--"]
    run(*launch, *words, env=env | faults.env, timeout=240, **device.JOB)
    assert not faults.unfired()
    on = "cpu" if device.SIMULATED else device.NAME
    assert_same_run(folder, training.reference("fp64", *flags, "--device", on))
    assert [x["world_size"] for x in records(folder)].count(WORKERS) > 3, "workers have joined"
    recoveries = records(folder, "events", "recovered")
    assert len(recoveries) >= 3
    assert not records(folder, "events", "resumed") + records(folder, "events", "repaired")
    record_property("figure", f"back in {max(x['seconds'] for x in recoveries):.1f} s at most")
