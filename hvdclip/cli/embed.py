"""Write a dataset's features as .npy files, alone or as one worker of a job.

Example:
  hvdclip embed --model logs/vit-b --data pairs.csv --output features/
"""

from __future__ import annotations

from collections.abc import Sequence

from hvdclip import api
from hvdclip.cli.arguments import parse
from hvdclip.config.evaluation import EmbedCommand
from hvdclip.config.parsing import flat_values


def read_config(words: Sequence[str]) -> EmbedCommand:
    return parse("embed", __doc__, EmbedCommand, words)


def main(words: Sequence[str]) -> int:
    api.embed(**flat_values(read_config(words)))
    return 0
