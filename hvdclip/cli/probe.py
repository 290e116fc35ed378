"""Fit classifiers on features and test them, alone or as one worker of a job.

Several models, checkpoints or numbers of shots give one table. Given again, such a command skips
the results that its --output already holds.

Examples:
  hvdclip probe --model logs/vit-b --train-data pets/train --test-data pets/test --output pets.json
  hvdclip probe --model logs/vit-b timm:resnet18.a1_in1k --checkpoints all --shots 4 all \\
      --train-data pets/train --test-data pets/test --output study.json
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
