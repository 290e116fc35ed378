"""Compute the steps of a --bitwise run again, alone or as one worker of a job.

It begins at the last checkpoint before --step, and changes nothing in the run. The exit code is 0
only if every step's gradient has the bits that the run recorded. It then shows the samples of that
step with the highest losses.

Example:
  hvdclip replay logs/exact --step 1200
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hvdclip import api
from hvdclip.cli.arguments import parse
from hvdclip.config.parsing import flat_values
from hvdclip.config.replay import ReplayCommand
from hvdclip.elastic.environment import speaks_for_the_job


def read_config(words: Sequence[str]) -> ReplayCommand:
    return parse("replay", __doc__, ReplayCommand, words)


def main(words: Sequence[str]) -> int:
    found = api.replay(**flat_values(read_config(words)))
    if speaks_for_the_job():
        print(_describe(found))
    return 0


def _describe(found: dict[str, Any]) -> str:
    first, last, samples = found["from_step"] + 1, found["step"], found["samples"]
    steps = f"Steps {first} to {last} have" if first < last else f"Step {last} has"
    lines = [f"{steps} the bits that the run recorded."]
    if samples:
        has_losses = samples[0]["loss"] is not None
        order = "highest losses" if has_losses else "largest gradients of their features"
        lines += [
            f"Step {last} has a loss of {found['loss']:.4g} and a gradient norm of "
            f"{found['grad_norm']:.4g}. Its samples with the {order}:",
            "",
            f"{'loss':>10}  {'gradient':>10}  sample",
        ]
    for x in samples:
        loss = "-" if x["loss"] is None else f"{x['loss']:.4g}"
        text = "" if x["text"] is None else f"  {x['text'][:80]!r}"
        place = "".join(c if c.isprintable() else "?" for c in f"{x['file']}, {x['row']}")
        lines.append(f"{loss:>10}  {x['gradient']:>10.3g}  {place}{text}")
    return "\n".join(lines)
