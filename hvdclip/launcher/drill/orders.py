"""What a drill tells its workers. It travels in the environment, so that it reaches any script."""

from __future__ import annotations

import json
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from hvdclip.atomic import atomic_path
from hvdclip.runs.checkpoints import save_tensors
from hvdclip.runs.layout import Record
from hvdclip.training.callbacks.base import Callback
from hvdclip.training.objectives.trace import depends_on_cuts
from hvdclip.training.plan import TrainingPlan
from hvdclip.training.state import TrainState

_VARIABLE = "HVDCLIP_DRILL"


@dataclass(frozen=True)
class DrillOrders:
    """Outside a drill they are empty."""

    flags: dict[str, Any] = field(default_factory=dict)
    """They replace the run's own."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """For the flags that the run leaves out."""
    start: str | None = None
    """The file of the weights that all of the drill's runs start from. The first writes it."""
    step_seconds: float = 0.0
    """The least time of a step, so that a tiny model's run is not over before a fault strikes."""
    in_script: bool = False

    @classmethod
    def from_environment(cls) -> DrillOrders:
        return cls(**json.loads(os.environ.get(_VARIABLE, "{}")))

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    def applied_to(self, given: dict[str, Any]) -> dict[str, Any]:
        """Bits can be compared in any precision, so a run that has them keeps its own."""
        return ({} if given.get("bitwise") else self.defaults) | given | self.flags

    def callbacks(self) -> list[Callback]:
        return [_SameStart(Path(self.start)), _Pace(self.step_seconds)] if self.start else []

    def end_script(self) -> None:
        """What follows its first run must not take the drill's weights for the real ones."""
        if self.in_script:
            raise SystemExit(0)


@dataclass(frozen=True)
class Start:
    parameters: dict[str, Tensor]
    depends_on_cuts: bool

    @classmethod
    def read(cls, path: Path) -> Start:
        with safe_open(path, "pt") as file:
            about = json.loads(file.metadata()["model"])
            return cls(
                {x: file.get_tensor(x) for x in about["parameters"]}, about["depends_on_cuts"]
            )


class _SameStart(Callback):
    """A script need not seed its model."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def prepare(self, state: TrainState) -> None:
        self._state = state
        if self._path.exists():
            state.model.load_state_dict(load_file(self._path))
            state.initial_weights = lambda: load_file(self._path)

    def begin(self, plan: TrainingPlan) -> None:
        if not self._path.exists():
            model = self._state.model
            weights = model.state_dict()
            names = [name for name, _ in model.named_parameters() if name in weights]
            about = {"parameters": names, "depends_on_cuts": depends_on_cuts(model)}
            with atomic_path(self._path) as temporary:
                save_tensors(temporary, weights, {"model": json.dumps(about)})


class _Pace(Callback):
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def on_step(self, record: Record) -> None:
        time.sleep(max(0.0, self._seconds - sum(record["seconds"].values())))
