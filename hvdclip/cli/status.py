"""Show a run's progress, workers, faults and last checkpoint, or a row for each run in a folder.

Examples:
  hvdclip status logs/vit-b --watch
  hvdclip status logs
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from hvdclip.cli.arguments import parse
from hvdclip.cli.watching import Status, watch
from hvdclip.config.report import StatusConfig
from hvdclip.runs.overview import OverviewReader, describe_overview, is_run
from hvdclip.runs.status import StatusReader, describe_status


def main(words: Sequence[str]) -> int:
    config = parse("status", __doc__, StatusConfig, words)
    read = _reader(Path(config.run))
    if config.watch:
        watch(read, _describe, config.interval, as_json=config.json)
    else:
        print(json.dumps(read(), indent=2) if config.json else _describe(read()))
    return 0


def _reader(folder: Path) -> Callable[[], Status]:
    if is_run(folder):
        return StatusReader(folder).read
    overview = OverviewReader(folder)
    return lambda: {"runs": overview.read()}


def _describe(status: Status) -> str:
    return describe_overview(status["runs"]) if "runs" in status else describe_status(status)
