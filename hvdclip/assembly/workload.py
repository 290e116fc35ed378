"""A model and its data, ready to be trained."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from hvdclip.config.training import TrainConfig
from hvdclip.distributed.group import Group
from hvdclip.models.base import TrainableModel
from hvdclip.training.callbacks.base import Callback
from hvdclip.training.objectives.base import Objective
from hvdclip.training.train_data import TrainData
from hvdclip.training.validator import Evaluator


@dataclass(frozen=True, kw_only=True)
class Workload:
    model: TrainableModel
    objective: Objective
    data: TrainData
    evaluators: Sequence[Evaluator]
    identity: dict[str, Any]
    """Its entries in `run.json`."""
    depends_on_cuts: bool
    initial_weights: Callable[[], dict[str, Tensor]]
    """Makes the weights that this job began with."""
    given_weights: Callable[[], dict[str, Tensor]]
    """Makes those of `--model`."""
    other_modules: dict[str, nn.Module] = field(default_factory=dict)
    """Trained with the model, but stored apart from it."""
    callbacks: Sequence[Callback] = ()
    """Those that advise on its data."""
    overlap: bool = True
    """Whether gradients can be sent while the backward pass runs."""
    check_replicas: Callable[[Group], None] | None = None
    open_other_data: Callable[[TrainConfig], TrainData] | None = None
    """Opens the files that other settings name, for the same model."""
