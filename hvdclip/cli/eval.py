"""Evaluate a model on one task or on a suite of tasks, alone or as one worker of a job.

Example:
  hvdclip eval --model logs/vit-b --task zeroshot --data imagenet/val --output zeroshot.json
  horovodrun -np 8 hvdclip eval --model logs/vit-b --suite suite.yaml --output suite.json
"""

from __future__ import annotations

from collections.abc import Sequence

from hvdclip import api
from hvdclip.cli.arguments import parse
from hvdclip.config.evaluation import EvalCommand
from hvdclip.config.parsing import flat_values


def read_config(words: Sequence[str]) -> EvalCommand:
    return parse("eval", __doc__, EvalCommand, words)


def main(words: Sequence[str]) -> int:
    api.evaluate(**flat_values(read_config(words)))
    return 0
