"""Runs the start of a training run unbroken, with one worker fewer, and under faults."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

from hvdclip.config.launcher import DrillConfig, LaunchConfig
from hvdclip.errors import UserError
from hvdclip.launcher.drill.fault_injector import Fault, FaultInjector
from hvdclip.launcher.drill.orders import DrillOrders, Start
from hvdclip.launcher.drill.verdict import Verdict, compare
from hvdclip.launcher.supervisor import Launcher
from hvdclip.runs import layout

log = logging.getLogger(__name__)

_FEWEST_STEPS = 20
_STEP_SECONDS = 0.1
_DEFAULTS = {"precision": "fp32", "tf32": False}  # Those for a GPU are too coarse for a verdict.


def drill(
    config: DrillConfig, arguments: Sequence[str], folder: Path, *, in_script: bool
) -> Verdict:
    """Each worker runs Python with `arguments`: the user's train command, or their script."""
    unbroken, control, broken = runs = [folder / x for x in ("unbroken", "control", "broken")]
    if any(run.exists() for run in runs):
        raise UserError(f"{folder} holds an earlier drill. Choose another --output.")
    start = folder.absolute() / "start.safetensors"
    start.unlink(missing_ok=True)

    def launcher(run: Path, workers: int, batch: int | None = None) -> Launcher:
        flags = {"logs": str(folder.absolute()), "name": run.name, "stop_at_step": config.steps}
        flags |= {"resume": "latest", "report_to": "none"}
        flags |= {"global_batch_size": batch} if batch else {}
        orders = DrillOrders(
            flags, _DEFAULTS, str(start), _STEP_SECONDS * (run == broken), in_script
        )
        settings = LaunchConfig(
            num_proc=workers, backend="local", heartbeat_timeout=config.heartbeat_timeout
        )
        return Launcher(settings, arguments, run / "workers", orders.as_environment())

    log.info("First, unbroken.")
    launcher(unbroken, config.num_proc).run()
    if not start.exists():
        raise UserError("the script ended without calling hvdclip.train, which a drill tests.")
    steps = (layout.last_record(unbroken, "metrics") or {"step": 0})["step"]
    if steps < _FEWEST_STEPS:
        raise UserError(
            f"the run has {steps} steps, and a drill needs {_FEWEST_STEPS}. Lengthen it."
        )
    identity = layout.read_identity(unbroken)
    batch, is_bitwise = identity["global_batch_size"], "arithmetic" in identity
    if is_bitwise and config.tolerance is not None:
        raise UserError("runs with --bitwise must agree in every bit. Leave out --tolerance.")
    if config.tolerance is None:
        log.info("Again with one worker fewer%s.", "" if is_bitwise else ", to measure rounding")
        launcher(control, config.num_proc - 1, batch).run()
    last = config.num_proc - 1
    faults = [
        Fault("kill", steps * 1 // 10, rank=0),
        Fault("join", steps * 2 // 10),
        Fault("freeze", steps * 3 // 10, rank=last),
        Fault("join", steps * 4 // 10),
        Fault("kill", steps * 6 // 10, rank=last),
    ]
    log.info("Again, under faults.")
    struck = launcher(broken, config.num_proc, batch)
    struck.run(FaultInjector(struck, broken, faults, config.num_proc).tick)
    yardstick = control if config.tolerance is None else config.tolerance
    return compare(unbroken, broken, faults, Start.read(start), yardstick)
