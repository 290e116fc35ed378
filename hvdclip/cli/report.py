"""Write one self-contained HTML page about a run, or overlay several.

Example:
  hvdclip report logs/vit-b logs/vit-b-siglip --output comparison.html
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from hvdclip.cli.arguments import parse
from hvdclip.config.report import ReportConfig


def main(words: Sequence[str]) -> int:
    config = parse("report", __doc__, ReportConfig, words)
    from hvdclip.report.page import write_report

    runs = [Path(run) for run in config.runs]
    output = Path(config.output) if config.output else runs[0] / "report.html"
    write_report(runs, output)
    print(output)
    return 0
