"""When checkpoints are saved, and how the state is loaded from one."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hvdclip.config.training import CheckpointConfig
from hvdclip.distributed.group import Group
from hvdclip.elastic.pausing import pause
from hvdclip.elastic.state import is_intact
from hvdclip.runs import checkpoints
from hvdclip.runs.files import retry_on_outage
from hvdclip.runs.layout import checkpoint_path, read_records, start_path
from hvdclip.training.run_directory import RunDirectory
from hvdclip.training.state import TrainState

log = logging.getLogger(__name__)


class Checkpointer:
    """Every worker must call each method that takes a group."""

    def __init__(
        self,
        config: CheckpointConfig,
        state: TrainState,
        directory: RunDirectory,
        *,
        library: str,
        save_architecture: Callable[[Path], None],
        keeps_start: bool = False,
    ) -> None:
        self._keeps_start = keeps_start
        self._config, self._state, self._directory = config, state, directory
        self._library, self._save_architecture = library, save_architecture
        self.saved_step = 0
        self._saved_time = time.monotonic()

    def load(self, checkpoint: Path) -> None:
        run, state = self._directory.path, self._state
        state.load_from_checkpoint(retry_on_outage(run, lambda: checkpoints.read_state(checkpoint)))
        if checkpoint.resolve().parents[1] != run.resolve():
            state.journal.entries, state.progress.best = [], None  # They are the other run's.
            state.progress.evaluated = state.progress.evaluated if state.cursor.step else {}

    def timer_has_run_out(self) -> bool:
        """By this worker's clock."""
        minutes = self._config.save_every_minutes
        return minutes > 0 and time.monotonic() - self._saved_time > 60 * minutes

    def note_step(self, *, timer_has_run_out: bool) -> None:
        """Call it before the step's commit, so that a save that falls due survives a fault."""
        config, cursor = self._config, self._state.cursor
        by_steps = config.save_every_steps and cursor.step % config.save_every_steps == 0
        by_epochs = config.save_frequency and cursor.epoch % config.save_frequency == 0
        if timer_has_run_out or by_steps or (by_epochs and cursor.epoch_step == 0):
            self._state.progress.save_wanted = cursor.step

    def save_if_due(self, group: Group) -> None:
        """In the background. It also makes up for a save that was lost with its writer."""
        if self._state.progress.save_wanted > self.saved_step:
            self.save(group, wait=False)

    def save_start(self, group: Group) -> None:
        """It waits, since weights that a step has moved could not make up for a lost save."""
        if self._keeps_start and self._state.cursor.step == 0:
            self._save_as_start(group, as_best=False)

    def save(self, group: Group, *, wait: bool = True, as_best: bool = False) -> None:
        self._state.sync_statistics(group)
        path = checkpoint_path(self._directory.path, self._state.cursor.step)
        group.run_on_rank0(lambda: self._write(path, wait=wait, as_best=as_best), "run.save")
        self.saved_step, self._saved_time = self._state.cursor.step, time.monotonic()

    def save_alone(self) -> None:
        """For workers that can form no group any more. The first that is intact does it."""
        if self._state.progress.identity is not None and is_intact(self._state):
            with self._directory.claimed_alone() as may_write:
                if may_write:
                    path = checkpoint_path(self._directory.path, self._state.cursor.step)
                    self._write(path, wait=True, as_best=False)

    def pause(self, group: Group) -> None:
        """Let workers join or leave. One that is told to go may be the first of many, so save."""

        def save() -> None:
            self.save(group)
            log.info("%s", self._directory.describe_saved())

        pause(before_leaving=save)

    def save_if_best(self, group: Group, metrics: Mapping[str, Any]) -> None:
        name, progress = self._config.best_metric, self._state.progress
        if name is None or (value := metrics.get(name)) is None:
            return
        sign = direction_of(name)

        def is_best() -> bool:
            best = self._best_so_far(name)
            return math.isfinite(value) and (best is None or sign * (value - best) > 0)

        if group.run_on_rank0(is_best, "best"):
            (self.save if self._state.cursor.step else self._save_as_start)(group, as_best=True)
            progress.best, progress.best_metric = value, name

    def _best_so_far(self, name: str) -> float | None:
        """None also where an earlier job went by another metric."""
        progress = self._state.progress
        if progress.best_metric is not None:
            return progress.best if progress.best_metric == name else None
        # Not every checkpoint names its metric, but the results hold the value under that name.
        values = (x["metrics"].get(name) for x in read_records(self._directory.path, "results"))
        return progress.best if progress.best in values else None

    def _save_as_start(self, group: Group, *, as_best: bool) -> None:
        path = start_path(self._directory.path)
        group.run_on_rank0(lambda: self._write(path, wait=True, as_best=as_best), "run.start")

    def _write(self, path: Path, *, wait: bool, as_best: bool) -> None:
        state = self._state.for_checkpoint()
        manifest = {
            **self._state.cursor.state_dict(),
            "library": self._library,
            "scaler": state["scaler"],
            "run": self._state.progress.identity,
        }
        content = checkpoints.Content(state, manifest, self._save_architecture)
        self._directory.write_checkpoint(path, content, wait=wait, as_best=as_best)


def direction_of(metric: str) -> int:
    """1 if higher is better, and else -1."""
    return -1 if metric.endswith(("loss", "rank", "mean_neg")) else 1
