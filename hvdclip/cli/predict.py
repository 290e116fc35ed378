"""Label new data with the head of a probe, alone or as one worker of a job.

The CSV file has the columns file, label and score.

Example:
  hvdclip probe --model logs/vit-b --train-data pets/train --test-data pets/test --output pets.json
  hvdclip predict --head pets.json --data pets/test --output labels.csv
"""

from __future__ import annotations

from collections.abc import Sequence

from hvdclip import api
from hvdclip.cli.arguments import parse
from hvdclip.config.inference import PredictCommand


def read_config(words: Sequence[str]) -> PredictCommand:
    return parse("predict", __doc__, PredictCommand, words)


def main(words: Sequence[str]) -> int:
    api.predict(read_config(words))
    return 0
