"""What an encoder's model was built from, as it was asked for and as it can be found again."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from hvdclip.config.model import ModelConfig
from hvdclip.config.weights import WeightChoice
from hvdclip.models.registry import is_run
from hvdclip.models.steps import path_of_step
from hvdclip.runs import checkpoints


@dataclass(frozen=True)
class BuiltFrom:
    given: ModelConfig
    pinned: ModelConfig
    """With a checkpoint in place of a run, which may go on, or of `best`, which may move."""
    choice: WeightChoice
    """Its starting model is pinned likewise."""
    step: int | None = None

    @classmethod
    def find(cls, given: ModelConfig, step: int | None, choice: WeightChoice) -> BuiltFrom:
        if choice.interpolate_from and is_run(choice.interpolate_from):
            choice = replace(choice, interpolate_from=_pin(Path(choice.interpolate_from))[0])
        if not is_run(given.model):
            return cls(given, given, choice)
        run = Path(given.model)
        checkpoint, step = _pin(run if step is None else path_of_step(run, step))
        return cls(given, replace(given, model=checkpoint), choice, step)


def _pin(path: Path) -> tuple[str, int | None]:
    path, manifest = checkpoints.find(path, weights_only=True)
    if path.is_relative_to(Path.cwd()):  # So that a project's folder can be moved as a whole.
        path = path.relative_to(Path.cwd())
    return str(path), manifest.get("step")
