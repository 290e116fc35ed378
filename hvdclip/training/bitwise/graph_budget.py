"""How many micro-batches' graphs a worker keeps between its passes. It changes no result."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from hvdclip.training.objectives.base import Batch
from hvdclip.training.objectives.nested import tensor_bytes

log = logging.getLogger(__name__)


@dataclass
class GraphBudget:
    """It lives through resets, and never grows back."""

    room: int
    """The bytes for all graphs. One is kept even if it is larger."""
    trial_graph: int
    trial_batch: int
    """The bytes of a micro-batch whose graph took `trial_graph`."""

    def bytes_for(self, batch: Batch) -> int:
        """A larger micro-batch has longer texts or more negatives."""
        graph = max(1, self.trial_graph)  # At 0, no smaller room would ever keep fewer.
        return int(graph * max(1, tensor_bytes(batch) / max(1, self.trial_batch)))

    def shrink_below(self, too_much: int) -> None:
        self.room = too_much // 2
        log.warning(
            f"this worker ran out of memory, so it redoes the step and keeps at most "
            f"{self.room >> 20:,} MB of graphs from now on. The result does not change."
        )
