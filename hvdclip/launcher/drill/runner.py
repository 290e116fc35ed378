"""Runs the start of a training run unbroken, with one worker fewer, and under faults."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from hvdclip.config.launcher import DrillConfig, LaunchConfig
from hvdclip.config.training import TrainConfig
from hvdclip.errors import UserError
from hvdclip.launcher.drill.fault_injector import Fault, FaultInjector
from hvdclip.launcher.drill.verdict import Verdict, compare
from hvdclip.launcher.supervisor import Launcher
from hvdclip.runs import layout

log = logging.getLogger(__name__)

_FEWEST_STEPS = 20


def drill(config: DrillConfig, words: Sequence[str], train: TrainConfig, folder: Path) -> Verdict:
    """`words` is the user's train command, and `train` what it means."""
    unbroken, control, broken = runs = [folder / x for x in ("unbroken", "control", "broken")]
    if any(run.exists() for run in runs):
        raise UserError(f"{folder} holds an earlier drill. Choose another --output.")

    def launcher(run: Path, workers: int, *more: str) -> Launcher:
        own = ["--logs", str(folder), "--name", run.name, "--stop-at-step", str(config.steps)]
        own += ["--resume", "latest", "--report-to", "none", *more]
        settings = LaunchConfig(num_proc=workers, heartbeat_timeout=config.heartbeat_timeout)
        return Launcher(settings, ["-m", "hvdclip", *words, *own], run / "workers")

    log.info("First, unbroken.")
    launcher(unbroken, config.num_proc).run()
    steps = (layout.last_record(unbroken, "metrics") or {"step": 0})["step"]
    if steps < _FEWEST_STEPS:
        raise UserError(
            f"the run has {steps} steps, and a drill needs {_FEWEST_STEPS}. Lengthen it."
        )
    batch = "--global-batch-size", str(layout.read_identity(unbroken)["global_batch_size"])
    if config.tolerance is None:
        log.info("Again with one worker fewer, to measure rounding.")
        launcher(control, config.num_proc - 1, *batch).run()
    last = config.num_proc - 1
    faults = [
        Fault("kill", steps * 1 // 10, rank=0),
        Fault("join", steps * 2 // 10),
        Fault("freeze", steps * 3 // 10, rank=last),
        Fault("join", steps * 4 // 10),
        Fault("kill", steps * 6 // 10, rank=last),
    ]
    log.info("Again, under faults.")
    struck = launcher(broken, config.num_proc, *batch)
    struck.run(FaultInjector(struck, broken, faults, config.num_proc).tick)
    yardstick = control if config.tolerance is None else config.tolerance
    return compare(unbroken, broken, faults, train, yardstick)
