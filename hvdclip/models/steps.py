"""Which checkpoints of a run `--checkpoints` and `--checkpoint` mean. Step 0 is its start."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from hvdclip.errors import UserError
from hvdclip.models.registry import is_run
from hvdclip.runs import checkpoints, layout

_STEPS_SHOWN = 20


def has_checkpoints(model: str) -> bool:
    return is_run(model) and bool(_steps_of(Path(model)))


def path_of_step(run: Path, step: int) -> Path:
    start = layout.start_path(run)
    return start if step == 0 and start.is_dir() else layout.checkpoint_path(run, step)


def best_step(run: Path) -> int | None:
    best = (run / "checkpoints/best").resolve()
    if best.name == layout.start_path(run).name:
        return 0
    return layout.step_of(best) if re.fullmatch(r"step_\d+", best.name) else None


def choose_steps(run: str, words: Sequence[str]) -> list[int]:
    """Those that the words `all`, `best`, `last` or numbers name, in rising order."""
    there = _steps_of(Path(run))
    steps: set[int] = set()
    for word in words or ["last"]:
        if word == "all":
            steps.update(there)
        elif word == "last":
            steps.add(checkpoints.find(Path(run), weights_only=True)[1]["step"])
        elif word == "best":
            if (best := best_step(Path(run))) is None:
                raise UserError(
                    f"{run} has no best checkpoint, which training keeps under --best-metric. "
                    "Ask for last, or for a step."
                )
            steps.add(best)
        elif int(word) in there:
            steps.add(int(word))
        else:
            shown = "..., " * (len(there) > _STEPS_SHOWN) + str(there[-_STEPS_SHOWN:])[1:-1]
            raise UserError(f"{run} has no checkpoint of step {word}. Choose among {shown}.")
    return sorted(steps)


def _steps_of(run: Path) -> list[int]:
    start = {0} if layout.start_path(run).is_dir() else set()
    return sorted(start.union(map(layout.step_of, layout.checkpoint_folders(run))))
