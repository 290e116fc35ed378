"""The checks of worker.py in real jobs."""

import contextlib
import sys

import pytest

from tests.jobs import Job, horovodrun, run

WORKER = [sys.executable, "-m", "tests.losses.worker"]


@pytest.mark.parametrize(("workers", "controller"), [(2, "mpi"), (3, "gloo")])
def test_losses_are_exact_under_horovod(workers, controller):
    output = run(*horovodrun(workers, controller), *WORKER, "horovod", timeout=120)
    assert output.count(f"checked on {workers} workers with HorovodGroup") == workers


@pytest.mark.parametrize("workers", [2, 3])
def test_losses_are_exact_under_torch_distributed(workers, tmp_path):
    options = {"env": {"GLOO_SOCKET_IFNAME": "lo"}, "timeout": 120}
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(Job(*WORKER, "torch", rank, workers, tmp_path / "store", **options))
            for rank in range(workers)
        ]
        for job in jobs:
            assert f"checked on {workers} workers with TorchGroup" in job.finish()
