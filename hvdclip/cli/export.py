"""Write a model for open_clip, transformers, sentence-transformers or ONNX, and check it.

Example:
  hvdclip export logs/vit-b --output vit-b-clip --format transformers
"""

from __future__ import annotations

from collections.abc import Sequence

from hvdclip.cli.arguments import parse
from hvdclip.config.export import ExportConfig


def main(words: Sequence[str]) -> int:
    config = parse("export", __doc__, ExportConfig, words)
    from hvdclip.export.exporter import export

    print(export(config))
    return 0
