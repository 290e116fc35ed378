"""Fit a classifier on a model's features and test it, alone or as one worker of a job.

Example:
  hvdclip probe --model logs/vit-b --train-data pets/train --test-data pets/test --output pets.json
"""

from __future__ import annotations

from collections.abc import Sequence

from hvdclip.cli.arguments import parse
from hvdclip.config.evaluation import ProbeCommand


def read_config(words: Sequence[str]) -> ProbeCommand:
    return parse("probe", __doc__, ProbeCommand, words)


def main(words: Sequence[str]) -> int:
    config = read_config(words)
    from hvdclip.evaluation.probe.task import Probe
    from hvdclip.evaluation.suite import Entry, evaluate

    evaluate([Entry(Probe, config.settings)], config.encoder, config.output)
    return 0
