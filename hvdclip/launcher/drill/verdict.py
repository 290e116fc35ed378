"""Judges a drill: does the run under faults differ from the unbroken one by more than rounding?

A control run, unbroken but with another number of workers, shows how large rounding is.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from hvdclip.config.parsing import build, read_settings
from hvdclip.config.training import TrainConfig
from hvdclip.launcher.drill.bits import Bits, compare_bits
from hvdclip.launcher.drill.fault_injector import Fault, seconds_to_recover
from hvdclip.launcher.drill.orders import Start
from hvdclip.runs import checkpoints, layout

# Each holds a relative difference under "loss", "grad_norm" and "weights".
Differences = dict[str, float]

# Training amplifies rounding by chance, so one control run gives only its order of magnitude.
_MARGIN = 20
# A control run may happen to add in the same order. No bound is below this.
_LEAST_BOUND = {"fp64": 1e-10, "fp32": 1e-4, "amp": 1e-4, "amp_bf16": 1e-4}
# Above this, a difference is not taken for rounding, whatever the control run shows.
_MOST_ROUNDING = {"fp64": 1e-6, "fp32": 1e-2, "amp": 0.25, "amp_bf16": 0.25}
# AdamW hides a gradient's scale from the weights. Its norm must show an error of this share.
_SMALLEST_FACTOR = 0.05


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
    noise: Differences | None
    """The control run's differences. None where the user has set the bounds, or they are 0."""
    bounds: Differences
    tolerance: float
    """The bound on `weight_distance`."""
    lost_update: float
    """About the `weight_distance` that losing the smallest update near a fault would give."""
    too_coarse: bool
    """A lost update, or a gradient that is off by a factor, could lie within the bounds."""
    advice: str
    bits: Bits | None = None
    """Under `--bitwise`, where they alone decide."""

    @property
    def all_fired(self) -> bool:
        return all(fault["fired"] for fault in self.faults)

    @property
    def differences(self) -> Differences:
        found = self.loss_difference, self.grad_norm_difference, self.weight_distance
        return dict(zip(("loss", "grad_norm", "weights"), found, strict=True))

    @property
    def fails(self) -> bool:
        other_samples = self.other_batches or self.lost_samples or self.repeated_samples
        within = all(x <= self.bounds[name] for name, x in self.differences.items())
        return bool(other_samples) or not (self.bits.agree if self.bits else within)

    @property
    def holds(self) -> bool:
        """It may neither hold nor fail. Bounds that the user has set are taken as they are."""
        return self.all_fired and not self.fails and not (self.too_coarse and self.noise)


def compare(
    unbroken: Path, broken: Path, faults: Sequence[Fault], start: Start, control: Path | float
) -> Verdict:
    """`control` is the control run, or the user's tolerance in its place."""
    train = build(TrainConfig, read_settings(TrainConfig, unbroken / "config.yaml"))
    reference = _Reference(unbroken, start.parameters)
    precision, lost_update = str(train.compute.precision), reference.smallest_update(faults)
    found, noise = reference.differences(broken), None
    bits = None
    if train.batch.bitwise:
        assert isinstance(control, Path)
        bits, bounds = compare_bits([unbroken, control, broken]), dict.fromkeys(found, 0.0)
    elif isinstance(control, Path):
        noise = reference.differences(control)
        bounds = {k: max(_MARGIN * x, _LEAST_BOUND[precision]) for k, x in noise.items()}
        # Training has amplified nothing in the first step, so there the worker count is at fault.
        if max(reference.step_differences(control, last=1).values()) > _MOST_ROUNDING[precision]:
            bounds = {k: min(x, _MOST_ROUNDING[precision]) for k, x in bounds.items()}
    else:
        bounds = dict.fromkeys(found, control)
    is_sharp = bounds["weights"] < lost_update / 2 and bounds["grad_norm"] < _SMALLEST_FACTOR
    is_rounding = not noise or max(*noise.values(), *found.values()) <= _MOST_ROUNDING[precision]
    pairs = reference.pairs(broken)
    samples = sum(x["samples"] for x in layout.read_records(broken, "metrics"))
    return Verdict(
        steps=len(pairs),
        faults=[_describe(fault, broken) for fault in faults],
        other_batches=sum(x["batch_digest"] != y.get("batch_digest") for x, y in pairs),
        lost_samples=sum(max(0, x["samples"] - y["samples"]) for x, y in pairs),
        repeated_samples=samples - sum(min(x["samples"], y["samples"]) for x, y in pairs),
        loss_difference=found["loss"],
        grad_norm_difference=found["grad_norm"],
        weight_distance=found["weights"],
        steps_redone=sum(x.get("steps_redone", 0) for x in layout.read_records(broken, "events")),
        noise=noise,
        bounds=bounds,
        tolerance=bounds["weights"],
        lost_update=lost_update,
        too_coarse=not (bits or (is_sharp and is_rounding)),
        advice=_advice(train, start.depends_on_cuts),
        bits=bits,
    )


def _advice(train: TrainConfig, cuts_matter: bool) -> str:
    if train.batch.bitwise:
        return "Keep the runs with --output, and `hvdclip replay` the first step that differs."
    if cuts_matter and not train.batch.fixed_micro_batches:
        return "The model has dropout or batch norm: add --fixed-micro-batches."
    if train.gradients.fp16_allreduce:
        return "Leave out --fp16-allreduce, whose result depends on the worker count."
    if train.compute.precision != "fp64":
        return (
            "Run it again with --precision fp64 or --bitwise, where rounding cannot be the cause."
        )
    return "Keep the runs with --output, and look for the first step at which they differ."


class _Reference:
    """The unbroken run, and the weights that it began with."""

    def __init__(self, run: Path, start: Mapping[str, Tensor]) -> None:
        self._records = list(layout.read_records(run, "metrics"))
        self._end, self._names = _weights(run), list(start)
        self._moved = self._distance(start)

    def pairs(self, run: Path) -> list[tuple[layout.Record, layout.Record]]:
        found = {x["step"]: x for x in layout.read_records(run, "metrics")}
        return [(x, found.get(x["step"], {"samples": 0})) for x in self._records]

    def step_differences(self, run: Path, last: int | None = None) -> Differences:
        pairs = self.pairs(run)[:last]
        return {
            name: max(_difference(x[name], y.get(name)) for x, y in pairs)
            for name in ("loss", "grad_norm")
        }

    def differences(self, run: Path) -> Differences:
        apart = self._distance(_weights(run))
        return self.step_differences(run) | {"weights": apart / max(self._moved, 1e-300)}

    def smallest_update(self, faults: Sequence[Fault]) -> float:
        """As a share of all updates, among the steps from the first fault to just after the last.

        An AdamW update is about as long as its learning rate, and updates that point the same way
        make the longest path, so this errs on the small side.
        """
        rates = [x["lr"] for x in self._records]
        steps = [fault.step for fault in faults] or [0, len(rates)]
        near = [rate for rate in rates[min(steps) : max(steps) + 2] if rate > 0]
        return min(near) / sum(rates) if near else 0.0

    def _distance(self, weights: Mapping[str, Tensor]) -> float:
        gaps = (weights[x].detach().double() - self._end[x].double() for x in self._names)
        return math.sqrt(sum(float(gap.square().sum()) for gap in gaps))


def _weights(run: Path) -> dict[str, Tensor]:
    return checkpoints.read_weights(checkpoints.find(run)[0])


def _describe(fault: Fault, run: Path) -> dict[str, object]:
    struck = fault.time if fault.kind != "join" else None
    seconds = seconds_to_recover(run, struck) if struck else None
    fired = fault.time is not None and (fault.kind == "join" or seconds is not None)
    return {"fault": str(fault), "step": fault.step, "fired": fired, "seconds_to_recover": seconds}


def _difference(expected: float | None, found: float | None) -> float:
    if expected is None or found is None:
        return 0 if expected == found else math.inf
    return abs(found - expected) / max(abs(expected), 1e-12)
