"""Runs the start of a training run twice, unbroken and under faults, and compares the two."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from hvdclip.cluster.launcher import Launcher
from hvdclip.cluster.saboteur import Fault, Saboteur, seconds_to_recover
from hvdclip.config.cluster import DrillConfig, LaunchConfig
from hvdclip.config.training import TrainConfig
from hvdclip.errors import UserError
from hvdclip.models.builder import build_model
from hvdclip.runs import checkpoints, layout
from hvdclip.training.survey import depends_on_cuts

log = logging.getLogger(__name__)

_TOLERANCES = {"fp64": 1e-6, "fp32": 1e-2, "amp": 0.25, "amp_bf16": 0.25}
_FEWEST_STEPS = 20


@dataclass(frozen=True)
class Verdict:
    steps: int
    faults: list[dict[str, object]]
    other_batches: int
    lost_samples: int
    repeated_samples: int
    loss_difference: float
    grad_norm_difference: float
    weight_distance: float
    """As a share of how far the unbroken run's weights moved."""
    steps_redone: int
    tolerance: float
    advice: str

    @property
    def all_fired(self) -> bool:
        return all(fault["fired"] for fault in self.faults)

    @property
    def holds(self) -> bool:
        differences = self.loss_difference, self.grad_norm_difference, self.weight_distance
        same_samples = not (self.other_batches or self.lost_samples or self.repeated_samples)
        return same_samples and all(x <= self.tolerance for x in differences)


def drill(config: DrillConfig, words: Sequence[str], train: TrainConfig, folder: Path) -> Verdict:
    """`words` is the user's train command, and `train` what it means."""
    unbroken, broken = folder / "unbroken", folder / "broken"
    if unbroken.exists() or broken.exists():
        raise UserError(f"{folder} holds an earlier drill. Choose another --output.")

    def launcher(run: Path, *more: str) -> Launcher:
        own = ["--logs", str(folder), "--name", run.name, "--stop-at-step", str(config.steps)]
        own += ["--resume", "latest", "--report-to", "none", *more]
        settings = LaunchConfig(
            num_proc=config.num_proc, heartbeat_timeout=config.heartbeat_timeout
        )
        return Launcher(settings, ["-m", "hvdclip", *words, *own], run / "workers")

    log.info("First, unbroken.")
    launcher(unbroken).run()
    steps = (layout.last_record(unbroken, "metrics") or {"step": 0})["step"]
    if steps < _FEWEST_STEPS:
        raise UserError(
            f"the run has {steps} steps, and a drill needs {_FEWEST_STEPS}. Lengthen it."
        )
    last = config.num_proc - 1
    faults = [
        Fault("kill", steps * 1 // 10, rank=0),
        Fault("join", steps * 2 // 10),
        Fault("freeze", steps * 3 // 10, rank=last),
        Fault("join", steps * 4 // 10),
        Fault("kill", steps * 6 // 10, rank=last),
    ]
    log.info("Again, under faults.")
    batch = layout.read_identity(unbroken)["global_batch_size"]
    second = launcher(broken, "--global-batch-size", str(batch))
    second.run(Saboteur(second, broken, faults, config.num_proc).tick)
    tolerance = (
        _TOLERANCES[train.compute.precision] if config.tolerance is None else config.tolerance
    )
    return compare(unbroken, broken, faults, train, tolerance)


def compare(
    unbroken: Path, broken: Path, faults: Sequence[Fault], train: TrainConfig, tolerance: float
) -> Verdict:
    expected = {x["step"]: x for x in layout.read_records(unbroken, "metrics")}
    found: dict[int, layout.Record] = {}
    repeated = 0
    for record in layout.read_records(broken, "metrics"):
        repeated += record["samples"] if record["step"] in found else 0
        found[record["step"]] = record
    pairs = [(x, found.get(step, {"samples": 0})) for step, x in expected.items()]
    network = build_model(train.model, train.loss, seed=train.batch.seed).network
    start = dict(network.named_parameters())
    ends = [checkpoints.read_weights(checkpoints.find(run)[0]) for run in (unbroken, broken)]
    cuts_matter = depends_on_cuts(network) and not train.batch.fixed_micro_batches
    return Verdict(
        steps=len(expected),
        faults=[_describe(fault, broken) for fault in faults],
        other_batches=sum(x["batch_digest"] != y.get("batch_digest") for x, y in pairs),
        lost_samples=sum(max(0, x["samples"] - y["samples"]) for x, y in pairs),
        repeated_samples=repeated + sum(max(0, y["samples"] - x["samples"]) for x, y in pairs),
        loss_difference=max(_difference(x["loss"], y.get("loss")) for x, y in pairs),
        grad_norm_difference=max(_difference(x["grad_norm"], y.get("grad_norm")) for x, y in pairs),
        weight_distance=_distance(ends[1], ends[0], start)
        / (_distance(start, ends[0], start) or math.nan),
        steps_redone=sum(x.get("steps_redone", 0) for x in layout.read_records(broken, "events")),
        tolerance=tolerance,
        advice="The model has dropout or batch norm: add --fixed-micro-batches."
        if cuts_matter
        else "Run it again with --precision fp64, where rounding cannot be the cause.",
    )


def _describe(fault: Fault, run: Path) -> dict[str, object]:
    struck = fault.time if fault.kind != "join" else None
    seconds = seconds_to_recover(run, struck) if struck else None
    fired = fault.time is not None and (fault.kind == "join" or seconds is not None)
    return {"fault": str(fault), "step": fault.step, "fired": fired, "seconds_to_recover": seconds}


def _difference(expected: float | None, found: float | None) -> float:
    if expected is None or found is None:
        return 0 if expected == found else math.inf
    return abs(found - expected) / max(abs(expected), 1e-12)


def _distance(
    one: Mapping[str, Tensor], other: Mapping[str, Tensor], names: Mapping[str, Tensor]
) -> float:
    squares = ((one[x].detach().double() - other[x].double()).square().sum() for x in names)
    return math.sqrt(sum(map(float, squares)))
