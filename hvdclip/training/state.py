"""All that a run must keep through a fault, and that a checkpoint holds."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hvdclip.distributed.group import Group
from hvdclip.elastic import environment
from hvdclip.elastic.state import PickleFreeState
from hvdclip.elastic.values import independent_copy
from hvdclip.models.lora import Adapters
from hvdclip.runs.records import Journal
from hvdclip.training.average import WeightAverage
from hvdclip.training.loss_scaler import LossScaler
from hvdclip.training.objectives.trace import running_statistics


@dataclass
class Progress:
    """What a run must remember besides weights, optimiser and cursor."""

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
    data_since: int = 0
    """The step from which `bad_samples` counts, at which an amendment last changed the data."""
    seconds: dict[str, float] = field(default_factory=dict)

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class TrainState(PickleFreeState):
    model: nn.Module
    journal: Journal
    progress: Progress
    job: str
    """Each worker makes one up, and the first sync settles which holds."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scaler: LossScaler,
        initial_weights: Callable[[], dict[str, Tensor]],
        adapters: Adapters | None = None,
        average: WeightAverage | None = None,
        **parts: Any,
    ) -> None:
        """`initial_weights` makes the model's again, should the workers' own not be trusted.
        Further `parts` have a `state_dict`, and stay out of the model's file."""
        others: dict[str, Any] = {"journal": Journal(), "progress": Progress(), **parts}
        others |= {"scaler": scaler} | ({"average": average} if average else {})
        self._adapters, self._average = adapters, average
        self._frozen = adapters.frozen_keys() if adapters else ()
        others["job"] = os.environ.get(environment.JOB) or uuid.uuid4().hex
        super().__init__(model, optimizer, load_checkpoint=self._start_over, **others)
        self.attempted = 0
        """The last step that this worker began."""
        self._initial_weights = initial_weights
        self._initial = independent_copy(self.state_dict() | {"model": None, "average": None})

    def for_checkpoint(self) -> dict[str, Any]:
        """Under "model" and "ema" stand whole models, with any adapters merged."""
        average = self._average
        # A worker may be told to leave while the average is in the model, being evaluated.
        with average.applied(False) if average else contextlib.nullcontext():
            state = {name: part for name, part in self.state_dict().items() if name != "job"}
            if self._adapters:
                state |= {"model": self._adapters.merged(), "lora": self._adapters.unmerged()}
            if average:
                with average.applied():
                    ema = self._adapters.merged() if self._adapters else self.model.state_dict()
                state |= {"ema": ema, "average": average.not_in(ema)}
        return state

    def load_from_checkpoint(self, stored: dict[str, Any]) -> None:
        state = stored | {"job": self.job, "model": trained_weights(stored)}
        if self._average:
            state["average"] = self._average.state_from(stored["ema"] | stored["average"])
        self.load_state_dict(state)

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        self._local.parts["model"].load_full(weights)

    def load_initial_weights(self) -> None:
        self.load_weights(self._initial_weights())
        if self._average:
            self._average.restart()

    @torch.no_grad()
    def sync_statistics(self, group: Group) -> None:
        """Batch norm's running statistics differ between workers. All must call it, and take
        rank 0's."""
        if (buffers := running_statistics(self.model)) and group.size > 1:
            firsts = group.run_on_rank0(lambda: buffers, "statistics")
            for own, first in zip(buffers, firsts, strict=True):
                own.copy_(first)

    def _start_over(self, _: object) -> None:
        """As the job began. It then opens the run anew, and loads its last checkpoint."""
        self.load_initial_weights()
        now = {name: x for name, x in self.state_dict().items() if name in ("model", "average")}
        self.load_state_dict(independent_copy(self._initial) | now | {"job": self.job})


def trained_weights(stored: dict[str, Any]) -> dict[str, Tensor]:
    """Of a checkpoint: all that training changes, under the keys of the model in training."""
    return stored.get("lora", stored["model"])
