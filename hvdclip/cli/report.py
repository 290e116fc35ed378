"""Write one self-contained HTML page about runs, or about the results of eval and probe.

Examples:
  hvdclip report logs/vit-b logs/vit-b-siglip --output comparison.html
  hvdclip probe --model logs/vit-b --train-data pets --test-data pets --shots 1 4 --output pets.json
  hvdclip report pets.json
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from hvdclip.cli.arguments import parse
from hvdclip.config.report import ReportConfig


def main(words: Sequence[str]) -> int:
    config = parse("report", __doc__, ReportConfig, words)
    from hvdclip.report.writing import write_report

    print(
        write_report([Path(x) for x in config.runs], Path(config.output) if config.output else None)
    )
    return 0
