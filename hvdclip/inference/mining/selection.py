"""Chooses an anchor's negatives among its nearest documents, as sentence-transformers does."""

from __future__ import annotations

from random import Random

import numpy as np

from hvdclip.config.mining import SelectionConfig
from hvdclip.inference.mining.texts import Anchor


class Selection:
    def __init__(self, config: SelectionConfig, most_positives: int) -> None:
        self._config = config
        limits = config.absolute_margin, config.relative_margin, config.max_score
        wanted = config.negatives * (1 if limits == (None, None, None) else 10)
        self._range_max = config.range_max or config.range_min + wanted + most_positives
        # The anchor's positives and its own copy may be among them.
        self.depth = self._range_max + most_positives + 1

    def choose(
        self, anchor: Anchor, positive: np.floating, scores: np.ndarray, documents: np.ndarray
    ) -> list[int]:
        """`scores` are the cosines of the `depth` nearest `documents`, best first, and `positive`
        is that of the anchor's least similar positive."""
        config = self._config
        kept = np.ones(len(scores), bool)
        if config.absolute_margin is not None:
            kept &= scores + config.absolute_margin <= positive
        if config.relative_margin is not None:
            kept &= scores <= positive - abs(positive) * config.relative_margin
        if config.max_score is not None:
            kept &= scores <= config.max_score
        if config.min_score is not None:
            kept &= scores >= config.min_score
        own = {*anchor.positives, anchor.twin}
        candidates = [x for x in documents[kept].tolist() if x not in own]
        window = candidates[config.range_min : self._range_max]
        if config.sampling == "top" or len(window) <= config.negatives:
            return window[: config.negatives]
        random = Random(f"{config.seed or 0} {anchor.row}")
        return [window[x] for x in sorted(random.sample(range(len(window)), config.negatives))]
