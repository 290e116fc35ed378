"""What one slow worker of two costs, with even and with balanced shares.

    python benchmarks/slow_worker.py [--speed 0.25] [--rounds 3] [flags of hvdclip train]

Each worker has a core of its own. Rank 1 is stopped and continued from outside, every few
milliseconds, so that it runs for only a part of the time. Two jobs take turns, of which one has
--no-balance-shares, and each is timed with and without the slowdown.
"""

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import fashion_mnist
import psutil
from training import shards

from hvdclip.runs.layout import read_records

FLAGS = "--model tiny --global-batch-size 512 --steps 100000 --device cpu --save-frequency 0"
PERIOD = 0.008  # With a shorter one, stopping and continuing cost the worker time of their own.
TIMED_STEPS = 6
PATIENCE = 120
LAST_ROUND_BEGINS = 170  # Seconds, so that a busy machine does fewer rounds.


class Job:
    def __init__(self, stack: contextlib.ExitStack, flags: list[str]) -> None:
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        command = [*fashion_mnist.HOROVODRUN, "-np", "2", "--gloo", "--gloo-timeout-seconds", "600"]
        command += [*fashion_mnist.HVDCLIP, "train", *FLAGS.split(), *flags]
        command += ["--train-data", shards("small"), "--logs", str(self._folder), "--name", "run"]
        with (self._folder / "log").open("w") as log:
            env = os.environ | {"OMP_NUM_THREADS": "1"}
            self._root = psutil.Popen(command, env=env, stdout=log, stderr=subprocess.STDOUT)
        stack.callback(self.tell, signal.SIGKILL)
        self.wait_until(lambda: self.records("metrics"))
        self.pids = [x["pid"] for x in self.events("workers")[-1]["workers"]]
        for pid, core in zip(self.pids, sorted(os.sched_getaffinity(0)), strict=False):
            for thread in psutil.Process(pid).threads():
                os.sched_setaffinity(thread.id, {core})

    def records(self, kind: str) -> list[dict]:
        return list(read_records(self._folder / "run", kind))

    def events(self, name: str) -> list[dict]:
        return [x for x in self.records("events") if x["event"] == name]

    def slow_workers(self) -> list[dict]:
        return ([{"workers": []}, *self.events("slow_workers")])[-1]["workers"]

    def wait_until(self, condition) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if self._root.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError((self._folder / "log").read_text())
            time.sleep(0.2)

    def step_seconds(self, *, after: int, steps: int = TIMED_STEPS) -> float:
        """The mean from one commit to the next, so that everything counts."""
        first = len(self.records("metrics")) + after
        self.wait_until(lambda: len(self.records("metrics")) > first + steps)
        records = self.records("metrics")
        return (records[first + steps]["time"] - records[first]["time"]) / steps

    def tell(self, number: int) -> None:
        for process in [*self._root.children(recursive=True), self._root]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


@contextlib.contextmanager
def slowed(pid: int, speed: float):
    done = threading.Event()

    def cycle() -> None:
        os.sched_setaffinity(0, os.sched_getaffinity(pid))  # Not on the healthy worker's core.
        with contextlib.suppress(PermissionError):  # Otherwise it may wake late on a busy core.
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
        while not done.is_set():
            start = time.perf_counter()
            time.sleep(PERIOD * speed)
            os.kill(pid, signal.SIGSTOP)
            time.sleep((time.perf_counter() - start) * (1 / speed - 1))
            os.kill(pid, signal.SIGCONT)

    thread = threading.Thread(target=cycle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def take_turn(job: Job, speed: float, *, balances: bool) -> tuple[float, float]:
    """Seconds a step, healthy and slowed. The job begins and ends with even shares."""
    job.tell(signal.SIGCONT)
    healthy = job.step_seconds(after=1)
    with slowed(job.pids[1], speed):
        if balances:
            job.wait_until(job.slow_workers)
            slow = job.step_seconds(after=3, steps=2 * TIMED_STEPS)
        else:
            slow = job.step_seconds(after=0, steps=TIMED_STEPS // 2)
    if balances:
        job.wait_until(lambda: not job.slow_workers())
        healthy = (healthy + job.step_seconds(after=3)) / 2
    job.tell(signal.SIGSTOP)
    return healthy, slow


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--speed", type=float, default=0.25)
    parser.add_argument("--rounds", type=int, default=3)
    options, flags = parser.parse_known_args()
    start = time.monotonic()
    with contextlib.ExitStack() as stack:
        jobs = {}
        for name, more in {"even shares": ["--no-balance-shares"], "balanced": []}.items():
            jobs[name] = Job(stack, [*flags, *more])
            jobs[name].step_seconds(after=0, steps=2)
            jobs[name].tell(signal.SIGSTOP)
        turns = {name: [] for name in jobs}
        for _ in range(options.rounds):
            for name, job in jobs.items():
                turns[name].append(take_turn(job, options.speed, balances=name == "balanced"))
            if time.monotonic() - start > LAST_ROUND_BEGINS:
                break
        named = [x for event in jobs["balanced"].events("slow_workers") for x in event["workers"]]
    healthy = statistics.median(x for times in turns.values() for x, _ in times)
    print(f"{' '.join([FLAGS, *flags])}; rank 1 runs for {options.speed:.0%} of the time")
    print(f"  healthy      {healthy:6.3f} s a step")
    for name, times in turns.items():
        ratios = [slow / usual for usual, slow in times]
        print(
            f"  {name:<12} {statistics.median(x for _, x in times):6.3f} s a step, "
            f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        )
    for worker in named:
        print("  named: rank {rank}, speed {speed}, {rows} rows".format(**worker))


if __name__ == "__main__":
    main()
