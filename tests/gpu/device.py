"""The device that these tests run on: TEST_DEVICE is cuda, cpu, or by default simulated."""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tests import jobs

KIND = os.environ.get("TEST_DEVICE", "simulated")
NAME = "cpu" if KIND == "cpu" else "cuda"
SIMULATED = KIND == "simulated"
# A fork cannot use CUDA, and no command may need a network.
JOB = {"fresh": KIND == "cuda"}
ENV = {"HF_HUB_OFFLINE": 1} | ({"TEST_SIMULATED_CUDA": 1} if SIMULATED else {})


def require_cuda_without_a_driver():
    """An old torch aborts when autograd meets a tensor that only claims to be on a GPU."""
    if not hasattr(torch._C, "_ensureCUDADeviceGuardSet"):
        pytest.skip(f"torch {torch.__version__} cannot pretend to have a GPU")


@contextlib.contextmanager
def calling(function, *arguments):
    """Starts `function(*arguments)` in a process of its own that has the device. Gives a function
    that waits for its JSON result."""
    with tempfile.TemporaryDirectory() as folder:
        order = [function.__module__, function.__name__, arguments]
        Path(folder, "call.json").write_text(json.dumps(order, default=str))
        with jobs.Job(sys.executable, "-m", "tests.gpu.callee", folder, env=ENV, **JOB) as job:

            def result():
                job.finish()
                return json.loads(Path(folder, "answer.json").read_text())

            yield result


def call(function, *arguments):
    with calling(function, *arguments) as result:
        return result()
