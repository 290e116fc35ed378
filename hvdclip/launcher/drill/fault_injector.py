"""Strikes the workers of a job on this machine with real signals, on a schedule."""

from __future__ import annotations

import logging
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hvdclip.launcher.supervisor import Launcher
from hvdclip.runs import layout

log = logging.getLogger(__name__)

_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "drain": signal.SIGTERM}


@dataclass
class Fault:
    kind: Literal["kill", "freeze", "drain", "join"]
    step: int
    """It strikes once this step is done, and a step has been done since the fault before."""
    rank: int = 0
    time: float | None = None

    def __str__(self) -> str:
        return "join" if self.kind == "join" else f"{self.kind} rank {self.rank}"


class FaultInjector:
    """Pass `tick` to `Launcher.run`. A join holds the job until it has `workers` again, since a
    short run could be over before the replacement has started."""

    def __init__(
        self, launcher: Launcher, run: Path, faults: Sequence[Fault], workers: int
    ) -> None:
        self._launcher, self._run, self._workers = launcher, run, workers
        self._waiting = list(faults)
        self._struck_generation = self._generation = 0
        self._formed = 0.0

    def tick(self) -> None:
        roster = self._launcher.roster
        if roster.generation != self._generation:
            self._generation, self._formed = roster.generation, time.time()
        last = layout.last_record(self._run, "metrics")
        if not self._waiting or last is None or last["step"] < self._waiting[0].step:
            return
        groups = [x for x in layout.read_records(self._run, "events") if x["event"] == "workers"]
        pids = [worker["pid"] for worker in groups[-1]["workers"]]
        is_current = groups[-1]["time"] > self._formed and len(pids) == len(roster.members)
        settled = is_current and not roster.peer_lost
        fresh = roster.generation > self._struck_generation and last["time"] > groups[-1]["time"]
        if not (settled and fresh) or len(pids) < self._launcher.min_np or roster.closed:
            return
        fault = self._waiting.pop(0)
        fault.step, fault.time = last["step"], time.time()
        self._launcher.min_np = self._workers if fault.kind == "join" else 1
        if fault.kind != "join":
            log.info("After step %d: %s.", fault.step, fault)
            self._struck_generation = roster.generation
            os.kill(pids[min(fault.rank, len(pids) - 1)], _SIGNALS[fault.kind])


def seconds_to_recover(run: Path, since: float) -> float | None:
    """From a fault at time `since` to the first step that a new group finished."""
    groups = (x for x in layout.read_records(run, "events") if x["event"] == "workers")
    formed = next((x["time"] for x in groups if x["time"] > since), float("inf"))
    steps = layout.read_records(run, "metrics")
    return next((x["time"] - since for x in steps if x["time"] > formed), None)
