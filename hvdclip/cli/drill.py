"""Run the start of a training run unbroken, then under kills, joins and a freeze, and compare.

It exits with 1 if the two runs differ by more than rounding.

Example:
  hvdclip drill -np 3 -- train --config run.yaml
"""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from hvdclip.cli import train
from hvdclip.cli.arguments import parse, split_at_command
from hvdclip.config.cluster import DrillConfig

if TYPE_CHECKING:
    from hvdclip.cluster.drill import Verdict


def main(words: Sequence[str]) -> int:
    own, command = split_at_command("drill", words, ["train"])
    config = parse("drill", __doc__, DrillConfig, own)
    settings = train.read_config(command[1:])
    from hvdclip.cluster.drill import drill
    from hvdclip.runs.records import to_line

    with tempfile.TemporaryDirectory(prefix="hvdclip-drill-") as scratch:
        folder = Path(config.output or scratch)
        verdict = drill(config, command, settings, folder)
        (folder / "drill.json").write_text(to_line(asdict(verdict) | {"holds": verdict.holds}))
    print(_describe(verdict))
    return 0 if verdict.holds and verdict.all_fired else 1


def _describe(verdict: Verdict) -> str:
    rows = []
    for fault in verdict.faults:
        seconds = fault["seconds_to_recover"]
        outcome = f"after step {fault['step']}" if fault["fired"] else "never happened"
        rows.append(
            (fault["fault"], outcome + (f", recovered in {seconds:.2f} s" if seconds else ""))
        )
    rows += [
        ("steps compared", f"{verdict.steps}, of which {verdict.steps_redone} redone"),
        ("batches that differ", str(verdict.other_batches)),
        ("samples lost, repeated", f"{verdict.lost_samples}, {verdict.repeated_samples}"),
        ("loss differs by", f"{verdict.loss_difference:.1e} at most"),
        ("gradient norm by", f"{verdict.grad_norm_difference:.1e} at most"),
        ("weights by", f"{verdict.weight_distance:.1e} of the way that they moved"),
    ]
    if not verdict.holds:
        ending = f"The promise FAILS, at a tolerance of {verdict.tolerance:g}. {verdict.advice}"
    elif not verdict.all_fired:
        ending = "No verdict: the run ended before every fault had struck. Raise --steps."
    else:
        ending = f"The promise holds, to a tolerance of {verdict.tolerance:g}."
    return "\n".join(["", *(f"{name:<24}{text}" for name, text in rows), "", ending])
