"""Times several training jobs, or calls, that take turns on the same cores.

All but one are stopped at any moment, loaders and all. A shared machine's speed drifts by a tenth
within minutes, and short turns give every job the same share of that.
"""

import contextlib
import json
import multiprocessing
import os
import select
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

from hvdclip.runs.layout import read_records

PATIENCE = 900  # Seconds for one step, or for the start with its compilation.
TURN_OF_A_CALL = 0.25


@dataclass
class Job:
    """One trainer's command line, which `contestant.py` runs under `starter`."""

    trainer: str
    flags: list
    starter: list
    env: dict
    beside: "Job | None" = None
    """Runs whenever this one does, and is not timed."""
    reports: list = field(default_factory=list)

    def start(self, stack: contextlib.ExitStack) -> None:
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.mkfifo(pipe := self._folder / "reports")
        self.pipe = stack.enter_context(pipe.open("r+b", buffering=0))
        command = [*self.starter, sys.executable, Path(__file__).with_name("contestant.py")]
        command += [self.trainer, pipe, *self.flags, "--logs", self._folder, "--name", "run"]
        with (self._folder / "log").open("w") as log:
            self._root = psutil.Popen(
                list(map(str, command)), env=os.environ | self.env, stdout=log, stderr=log
            )
        self._family = []
        stack.callback(self._end)
        if self.beside:
            self.beside.start(stack)

    def await_step(self) -> None:
        deadline = time.monotonic() + PATIENCE
        while not select.select([self.pipe], [], [], 1)[0]:
            if self._root.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError((self._folder / "log").read_text())
        self.reports.append(json.loads(self.pipe.readline()))

    def meet_family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._family = [*self._root.children(recursive=True), self._root]
        if self.beside:
            self._family += self.beside.meet_family()
        return self._family

    def tell(self, action: str) -> None:
        for process in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, action)()

    def _end(self) -> None:
        self.meet_family()
        self.tell("kill")
        self._root.wait()
        self.records = list(read_records(self._folder / "run", "metrics"))


def take_turns(jobs: list[Job], *, warm_up: int, turns: int, steps: int) -> list[list[float]]:
    """For each job, the seconds a step in each of its turns of `steps` steps."""
    seconds = [[] for _ in jobs]
    with contextlib.ExitStack() as stack:
        for job in jobs:
            job.start(stack)
            for _ in range(warm_up - 1):
                job.await_step()
            job.meet_family()
            job.await_step()
            job.tell("suspend")
        for _ in range(turns):
            for job, times in zip(jobs, seconds, strict=True):
                start = time.perf_counter()
                job.tell("resume")
                for _ in range(steps):
                    job.await_step()
                job.tell("suspend")
                times.append((time.perf_counter() - start) / steps)
    return seconds


def calls_in_turns(makers: list[Callable]) -> list[tuple[float, object]]:
    """Each maker prepares a call in a new process. Gives each call's seconds and its result."""
    context, running = multiprocessing.get_context("spawn"), {}
    seconds, results = [0.0] * len(makers), [None] * len(makers)
    with contextlib.ExitStack() as stack:
        for number, make in enumerate(makers):
            ours, theirs = context.Pipe()
            with theirs:
                (child := context.Process(target=_prepare_and_call, args=(make, theirs))).start()
            stack.callback(child.kill)
            ours.recv()
            (process := psutil.Process(child.pid)).suspend()
            ours.send("go")
            running[number] = process, ours
        while running:
            for number, (process, connection) in list(running.items()):
                start = time.perf_counter()
                process.resume()
                is_done = connection.poll(TURN_OF_A_CALL)
                process.suspend()
                seconds[number] += time.perf_counter() - start
                if is_done:
                    results[number] = connection.recv()
                    del running[number]
    return list(zip(seconds, results, strict=True))


def _prepare_and_call(make: Callable, connection) -> None:
    call = make()
    connection.send("ready")
    connection.recv()
    connection.send(call())


def speed_up(ours: list[float], theirs: list[float]) -> str:
    """The median of the turns' ratios, with its quartiles."""
    ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
    low, middle, high = np.percentile(ratios, [25, 50, 75])
    return f"{middle:.2f}× ({low:.2f} to {high:.2f})"
