"""Check that faults do not change the result of your training command or script.

The drill trains the first steps without faults, and again while workers are killed, added and
frozen. A third run, with one worker fewer, measures rounding. The exit code is 1 if the faults
changed more than rounding does, or if rounding is too large to tell. With --bitwise, all three
runs must have the same bits.

Example:
  hvdclip drill -np 3 -- train --config run.yaml
  hvdclip drill -np 3 -- python script.py
"""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from hvdclip.cli import train
from hvdclip.cli.arguments import parse, split_at_command
from hvdclip.config.launcher import DrillConfig
from hvdclip.launcher.command import is_python, worker_arguments

if TYPE_CHECKING:
    from hvdclip.launcher.drill.verdict import Verdict

_DIFFERENCES = {
    "loss": ("loss differs by", "at most"),
    "grad_norm": ("gradient norm by", "at most"),
    "weights": ("weights by", "of the way that they moved"),
}


def main(words: Sequence[str]) -> int:
    own, command = split_at_command("drill", words, ["train"])
    config = parse("drill", __doc__, DrillConfig, own)
    arguments, in_script = worker_arguments(command), is_python(command[0])
    if not in_script:
        train.read_config(command[1:])
    from hvdclip.launcher.drill.runner import drill
    from hvdclip.runs.records import to_line

    with tempfile.TemporaryDirectory(prefix="hvdclip-drill-") as scratch:
        folder = Path(config.output or scratch)
        verdict = drill(config, arguments, folder, in_script=in_script)
        (folder / "drill.json").write_text(to_line(asdict(verdict) | {"holds": verdict.holds}))
    print(describe(verdict))
    return 0 if verdict.holds else 1


def describe(verdict: Verdict) -> str:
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
    ]
    if bits := verdict.bits:
        rows.append(("first step that differs", str(bits.first_other_step or "none")))
        rows += [(f"SHA-256, {name}", x) for name, x in bits.sha256.items()]
    for name, (label, unit) in () if bits else _DIFFERENCES.items():
        noise = f"rounding {verdict.noise[name]:.1e}, " if verdict.noise else ""
        limits = f"({noise}bound {verdict.bounds[name]:.1e})"
        rows.append((label, f"{verdict.differences[name]:.1e} {unit} {limits}"))
    return "\n".join(["", *(f"{name:<24}{text}" for name, text in rows), "", _ending(verdict)])


def _ending(verdict: Verdict) -> str:
    blind_spot = (
        f"a lost update (about {verdict.lost_update:.1e} in the weights) or a gradient that is off "
        "by a factor could pass unseen"
    )
    if verdict.fails:
        how = "in their bits" if verdict.bits else "by more than the bounds"
        return f"The promise FAILS: the runs differ {how}. {verdict.advice}"
    if not verdict.all_fired:
        return "No verdict: the run ended before every fault had struck. Raise --steps."
    if not verdict.holds:
        return (
            "No verdict: the precision is too coarse to judge. The samples were the same, but "
            f"unbroken runs already differ so much that {blind_spot}. {verdict.advice}"
        )
    if verdict.bits:
        return "The promise holds, bit for bit."
    if verdict.too_coarse:
        return f"The runs agree to --tolerance {verdict.tolerance:g}, at which {blind_spot}."
    return f"The promise holds, to a tolerance of {verdict.tolerance:.2g}."
