"""Fit a classifier on a model's features and test it, alone or as one worker of a job.

Example:
  hvdclip probe --model logs/vit-b --train-data pets/train --test-data pets/test --output pets.json
"""

from __future__ import annotations

from collections.abc import Sequence

from hvdclip import api
from hvdclip.cli.arguments import parse
from hvdclip.config.evaluation import ProbeCommand
from hvdclip.config.parsing import flat_values


def read_config(words: Sequence[str]) -> ProbeCommand:
    return parse("probe", __doc__, ProbeCommand, words)


def main(words: Sequence[str]) -> int:
    api.probe(**flat_values(read_config(words)))
    return 0
