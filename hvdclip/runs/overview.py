"""The runs in a folder, one row each."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hvdclip.errors import UserError
from hvdclip.runs import layout
from hvdclip.runs.status import StatusReader, describe_span

_DEEPEST = 6
_INSIDE_A_RUN = {"checkpoints", "lease", "tensorboard", "wandb", "workers"}
_TITLES = ("run", "state", "step", "loss", "samples/s", "workers", "faults", "last step", "")


def is_run(folder: Path) -> bool:
    """Also one that has lost its identity."""
    return any(os.path.exists(folder / name) for name in (layout.IDENTITY, "metrics.jsonl"))


class OverviewReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._readers: dict[Path, StatusReader] = {}

    def read(self) -> list[dict[str, Any]]:
        """Each run's status, with its `name`. One that cannot be read has an `error` instead."""
        runs = list(_find_runs(self._folder, _DEEPEST, {self._folder.resolve()}))
        if not runs:
            raise UserError(
                f"{self._folder} is not a run folder, and holds none. Give the folder LOGS/NAME of "
                "a training run, or LOGS."
            )
        self._readers = {run: self._readers.get(run) or StatusReader(run) for run in runs}
        return [{"name": str(x.relative_to(self._folder))} | self._status(x) for x in runs]

    def _status(self, run: Path) -> dict[str, Any]:
        try:
            return self._readers[run].read()
        except UserError as error:
            return {"run": str(run), "state": "unreadable", "error": str(error)}


def _find_runs(folder: Path, depth: int, seen: set[Path]) -> Iterator[Path]:
    """A name with slashes may put one run inside another."""
    try:
        names = sorted(x.name for x in os.scandir(folder) if os.path.isdir(x))
    except OSError:
        return
    skipped = _INSIDE_A_RUN if is_run(folder) else set()
    for child in (folder / x for x in names if x not in skipped and not x.startswith(".")):
        if is_run(child):
            yield child
        if depth > 1 and child.resolve() not in seen:
            seen.add(child.resolve())
            yield from _find_runs(child, depth - 1, seen)


def describe_overview(statuses: Sequence[dict[str, Any]]) -> str:
    rows = [_TITLES, *map(_cells, statuses)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines)


def _cells(status: dict[str, Any]) -> tuple[str, ...]:
    if "error" in status:
        return (status["name"], status["state"], *["-"] * (len(_TITLES) - 3), status["error"])
    slow, ended = len(status["slow_workers"]), status["last_step_time"]
    return (
        status["name"],
        status["state"],
        f"{status['step']:,}/{status['steps']:,}",
        "-" if status["loss"] is None else f"{status['loss']:.4f}",
        f"{status['samples_per_second']:,.0f}" if status["samples_per_second"] else "-",
        f"{len(status['workers'])}{f' ({slow} slow)' if slow else ''}",
        str(status["recoveries"] + status["resumes"]),
        f"{describe_span(time.time() - ended)} ago" if ended else "-",
        "amended" if status["amendments"] else "",
    )
