"""Starts real jobs, each with a time limit and its output in a file."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[1]
HVDCLIP = [sys.executable, "-m", "hvdclip"]
HOROVODRUN = [sys.executable, "-m", "horovod.runner.launch"]
# Names of this machine that horovodrun starts without ssh. It gives up a whole host for one death.
LOCAL_HOSTS = ["localhost", "127.0.0.1", "127.1", "127.0.1", "2130706433"]


def require(*names):
    """Skip without these modules, programs or paths; under CI=true, fail."""
    for name in names:
        if name.startswith("/"):
            found = Path(name).exists()
        else:
            found = shutil.which(name) or importlib.util.find_spec(name)
        if not found:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is missing")


def horovodrun(workers, controller="gloo"):
    """The words before the command of a job of fixed size."""
    require("horovod")
    if controller == "mpi":
        require("mpirun")
        return [*HOROVODRUN, "-np", workers, "--mpi", "--mpi-args=--oversubscribe"]
    return [*HOROVODRUN, "-np", workers, "--gloo"]


def elastic_horovodrun(workers):
    """The words before the command of a job that outlives all but one of its workers."""
    require("horovod")
    hosts = ",".join(f"{host}:1" for host in LOCAL_HOSTS[:workers])
    return [*HOROVODRUN, "-np", workers, "--min-np", 1, "-H", hosts, "--network-interface", "lo"]


class Job:
    """A command in the background. As a context manager, it leaves no process behind."""

    def __init__(self, *words, env=None, cwd=None, timeout=300):
        self.deadline = time.monotonic() + timeout
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        extra = {name: str(value) for name, value in (env or {}).items()}
        paths = os.pathsep.join(filter(None, [extra.pop("PYTHONPATH", None), str(ROOT)]))
        self.process = subprocess.Popen(
            [str(word) for word in words],
            env=os.environ | {"PYTHONPATH": paths} | extra,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def wait_until(self, condition, what="the condition"):
        """Poll until `condition()` is true, and return it. The job must not end first."""
        while True:
            ended = self.process.poll() is not None
            if result := condition():
                return result
            assert not ended, f"the job ended before {what}:\n{self.output}"
            assert time.monotonic() < self.deadline, f"timed out before {what}:\n{self.output}"
            time.sleep(0.01)

    def finish(self, code=0):
        """Wait for the end, check the exit code unless `code` is None, and return the output."""
        self.wait_until(lambda: self.process.poll() is not None, "its end")
        assert code in (None, self.process.returncode), f"{self.process.returncode}\n{self.output}"
        return self.output

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            root = psutil.Process(self.process.pid)
            for process in [*root.children(recursive=True), root]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()


def run(*words, code=0, **options):
    """Run a command to its end and return its output."""
    with Job(*words, **options) as job:
        return job.finish(code)
