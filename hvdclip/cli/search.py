"""List the samples of an embed folder that are nearest to a text or to a file, by cosine.

Example:
  hvdclip embed --model logs/vit-b --data pairs.csv --output features/
  hvdclip search features/ "a red kite" --top 5
"""

from __future__ import annotations

import json
from collections.abc import Sequence

from hvdclip.cli.arguments import parse
from hvdclip.config.inference import SearchCommand

FORMAT_VERSION = 1
_SHOWN_CHARACTERS = 80


def main(words: Sequence[str]) -> int:
    config = parse("search", __doc__, SearchCommand, words)
    from hvdclip.evaluation.comparison import aligned
    from hvdclip.inference.search import search

    matches = search(config)
    if config.json:
        print(json.dumps({"format_version": FORMAT_VERSION, "matches": matches}, indent=2))
        return 0
    rows = []
    for match in matches:
        texts = [match["text"]] if "text" in match and not config.captions else match["captions"]
        about = " | ".join(texts) or ", ".join(match["labels"])
        rows.append([f"{match['score']:.4f}", match["file"], about[:_SHOWN_CHARACTERS]])
    print(aligned(rows))
    return 0
