"""Starts real jobs, each with a time limit and its output in a file."""

import contextlib
import functools
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.faults import forks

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


@functools.cache
def fork_server():
    """Its address, and what must live as long as it does."""
    folder = tempfile.TemporaryDirectory()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{folder.name}/forks")
        listener.listen(64)
        command = [sys.executable, "-u", "-m", forks.__name__, str(listener.fileno())]
        server = subprocess.Popen(
            command, cwd=ROOT, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]
        )
        return listener.getsockname(), folder, server


def job_environment(env, *, fresh):
    extra = {name: str(value) for name, value in env.items()}
    paths = [extra.get("PYTHONPATH"), str(ROOT / "tests/faults/site"), str(ROOT)]
    extra["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if not fresh and importlib.util.find_spec("horovod"):
        extra[forks.VARIABLE] = fork_server()[0]
    return os.environ | extra


class Job:
    """A command in the background. As a context manager, it leaves no process behind.

    Unless `fresh`, hvdclip's workers are forks of a process that has done their imports.
    """

    def __init__(self, *words, env=None, cwd=None, timeout=300, fresh=False):
        self.deadline = time.monotonic() + timeout
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            [str(word) for word in words],
            env=job_environment(env or {}, fresh=fresh),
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
