"""Show a run's progress, workers, faults and last checkpoint.

Example:
  hvdclip status logs/vit-b
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from hvdclip.cli.arguments import parse
from hvdclip.config.report import StatusConfig
from hvdclip.runs.status import describe_status, read_status


def main(words: Sequence[str]) -> int:
    config = parse("status", __doc__, StatusConfig, words)
    status = read_status(Path(config.run))
    print(json.dumps(status, indent=2) if config.json else describe_status(status))
    return 0
