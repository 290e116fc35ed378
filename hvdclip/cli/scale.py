"""Change the number of workers of a run that `hvdclip launch` is training.

The global batch stays as it is. It works from any machine that can write the run folder.

Example:
  hvdclip scale logs/vit-b 16
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from hvdclip.cli.arguments import parse
from hvdclip.config.launcher import ScaleConfig
from hvdclip.runs import requests


def main(words: Sequence[str]) -> int:
    config = parse("scale", __doc__, ScaleConfig, words)
    print(requests.ask(Path(config.run), requests.Request(config.workers)))
    return 0
