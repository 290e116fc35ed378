"""What a run must remember besides weights, optimiser and cursor."""

from __future__ import annotations

import os
import uuid
from dataclasses import dataclass, field
from typing import Any

from hvdclip.elastic import environment


@dataclass
class Progress:
    identity: dict[str, Any] | None = None
    """As in `run.json`. None until this job has opened the run folder."""
    save_wanted: int = 0
    """The last step at which a checkpoint fell due."""
    evaluated: dict[str, int] = field(default_factory=dict)
    """The last step of each evaluator."""
    best: float | None = None
    best_metric: str | None = None
    """Whose value `best` is."""
    bad_samples: int = 0
    seconds: dict[str, float] = field(default_factory=dict)

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def new_job_id() -> str:
    """Each worker makes one up, and the first sync settles which holds."""
    return os.environ.get(environment.JOB) or uuid.uuid4().hex
