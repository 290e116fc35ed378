"""Which checkpoints `--model` and `--checkpoints` mean."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hvdclip.config.model import ModelConfig
from hvdclip.errors import UserError
from hvdclip.models.registry import is_run
from hvdclip.runs import checkpoints, layout

_STEPS_SHOWN = 20


@dataclass(frozen=True)
class BuiltFrom:
    given: ModelConfig
    pinned: ModelConfig
    """With a checkpoint in place of a run, which may go on, or of `best`, which may move."""
    step: int | None = None

    @classmethod
    def find(cls, given: ModelConfig, step: int | None) -> BuiltFrom:
        if not is_run(given.model):
            return cls(given, given)
        path = Path(given.model)
        path = path if step is None else layout.checkpoint_path(path, step)
        path, manifest = checkpoints.find(path, weights_only=True)
        if path.is_relative_to(Path.cwd()):  # So that a project's folder can be moved as a whole.
            path = path.relative_to(Path.cwd())
        return cls(given, replace(given, model=str(path)), manifest.get("step"))


def has_checkpoints(model: str) -> bool:
    return is_run(model) and bool(layout.checkpoint_folders(Path(model)))


def choose_steps(run: str, words: Sequence[str]) -> list[int]:
    """Those that `--checkpoints` names, in rising order."""
    there = list(map(layout.step_of, layout.checkpoint_folders(Path(run))))
    steps: set[int] = set()
    for word in words or ["last"]:
        if word == "all":
            steps.update(there)
        elif word == "last":
            steps.add(layout.step_of(checkpoints.find(Path(run), weights_only=True)[0]))
        elif word == "best":
            best = Path(run, "checkpoints/best").resolve()
            if not re.fullmatch(r"step_\d+", best.name):
                raise UserError(
                    f"{run} has no best checkpoint, which training keeps under --best-metric. "
                    "Give --checkpoints all, last or steps."
                )
            steps.add(layout.step_of(best))
        elif int(word) in there:
            steps.add(int(word))
        else:
            shown = "..., " * (len(there) > _STEPS_SHOWN) + str(there[-_STEPS_SHOWN:])[1:-1]
            raise UserError(f"{run} has no checkpoint of step {word}. Choose among {shown}.")
    return sorted(steps)
