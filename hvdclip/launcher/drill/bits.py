"""Compares runs that have `--bitwise`, which must agree in every bit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdclip.runs import checkpoints, layout

_COMPARED = ("batch_digest", "loss", "grad_norm", "grad_digest")


@dataclass(frozen=True)
class Bits:
    sha256: dict[str, str]
    """Of each run's last `model.safetensors`, by the run's name."""
    first_other_step: int | None
    """The first whose samples, loss or gradient differ in any run."""

    @property
    def agree(self) -> bool:
        return len(set(self.sha256.values())) == 1 and self.first_other_step is None


def compare_bits(runs: Sequence[Path]) -> Bits:
    hashes = {x.name: checkpoints.find(x)[1]["checksums"][checkpoints.WEIGHTS] for x in runs}
    first, *others = (
        {x["step"]: [x[name] for name in _COMPARED] for x in layout.read_records(run, "metrics")}
        for run in runs
    )
    differing = (k for x in others for k in first.keys() | x.keys() if first.get(k) != x.get(k))
    return Bits(hashes, min(differing, default=None))
