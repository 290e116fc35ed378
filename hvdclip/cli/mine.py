"""Find hard negatives for pairs of texts, alone or as one worker of a job.

The output has a row for each pair, and can be given to `hvdclip train` as --train-data.

Example:
  hvdclip mine --model hf:sentence-transformers/all-MiniLM-L6-v2 --data pairs.jsonl \\
      --negatives 5 --relative-margin 0.05 --output mined.jsonl
"""

from __future__ import annotations

from collections.abc import Sequence

from hvdclip import api
from hvdclip.cli.arguments import parse
from hvdclip.config.mining import MineCommand
from hvdclip.config.parsing import flat_values


def read_config(words: Sequence[str]) -> MineCommand:
    return parse("mine", __doc__, MineCommand, words)


def main(words: Sequence[str]) -> int:
    api.mine(**flat_values(read_config(words)))
    return 0
