"""Ties the committed state to the run folder, anew for each group of workers."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from hvdclip.config.training import TrainConfig
from hvdclip.data.dataset import Dataset
from hvdclip.distributed.group import Group
from hvdclip.elastic import environment
from hvdclip.elastic.data_outage import require_same_files
from hvdclip.elastic.lifecycle import lifecycle
from hvdclip.elastic.pausing import pause
from hvdclip.elastic.state import PickleFreeState, is_intact, take_repairs
from hvdclip.elastic.values import independent_copy
from hvdclip.errors import UserError
from hvdclip.models.base import TwoTowerModel
from hvdclip.runs import checkpoints, layout, lease
from hvdclip.runs.files import write_patiently
from hvdclip.runs.libraries import describe_differences
from hvdclip.runs.records import Journal, event
from hvdclip.runs.writer import RunWriter
from hvdclip.training.objectives.trace import running_statistics
from hvdclip.training.progress import Progress, new_job_id
from hvdclip.training.resume.identity import Identity, changed_settings
from hvdclip.training.resume.opening import has_finished, open_run
from hvdclip.training.step import TrainStep

log = logging.getLogger(__name__)

_RENEWING_RANKS = 4


class Keeper:
    """Owns the run's state. Every worker must call each method that takes a group."""

    def __init__(
        self,
        run: Path,
        config: TrainConfig,
        identity: Identity,
        model: TwoTowerModel,
        source: Dataset,
        stepper: TrainStep,
        initial_weights: Callable[[], dict[str, torch.Tensor]],
        *,
        run_exists: bool,
    ) -> None:
        self.run, self._config, self._model, self._source = run, config, model, source
        self._identity, self._run_exists = identity, run_exists
        self.journal, self.progress = Journal(), Progress()
        self.state: Any = PickleFreeState(
            model.network,
            stepper.optimizer,
            stepper.scaler,
            journal=self.journal,
            progress=self.progress,
            job=new_job_id(),
            load_checkpoint=self._start_over,
        )
        self._initial_weights = initial_weights
        self._initial = independent_copy(self.state.state_dict() | {"model": None})
        self.cursor = self.state.cursor
        self.attempted = 0
        """The last step that this worker began."""
        self._lease: lease.Lease | None = None
        self._writer: RunWriter | None = None
        self._saved_step = 0
        self._saved_time = time.monotonic()

    def attach(self, group: Group) -> bool:
        """Take the folder over and level it with the state. False if the run was finished."""
        self._stop_writing()
        workers = self._meet(group)
        require_same_files(group, self._source.info.missing_files)
        self._take_lease(group, [x["process"] for x in workers])
        step_before, history = self.cursor.step, []
        if self.progress.identity is None:
            assert self._lease is not None
            facts = self.run, self._lease, self._config, self._source, self._identity, group.size
            opened = group.run_on_rank0(lambda: open_run(*facts), "run.open")
            if opened["finished"]:
                return False
            if opened["starts_again"]:  # The model may be that of a checkpoint which is damaged.
                self._model.network.load_state_dict(self._initial_weights())
            self._start_from(opened["checkpoint"], opened["identity"])
            if opened["checkpoint"] or opened["steps_redone"]:
                log.info("Continuing from step %d.", self.cursor.step)
                history = [event("resumed", self.cursor.step, steps_redone=opened["steps_redone"])]
        elif failures := [x for x in workers if x["failed_seconds_ago"] is not None]:
            seconds = round(max(x["failed_seconds_ago"] for x in failures), 3)
            redone = max(0, max(x["attempted"] for x in workers) - step_before)
            history = [event("recovered", step_before, seconds=seconds, steps_redone=redone)]
            log.info("Lost a worker; going on from step %d with %d.", step_before, group.size)
        else:
            log.info("Going on from step %d with %d worker(s).", step_before, group.size)
        roster = [
            {"rank": rank, "host": x["process"]["host"], "pid": x["process"]["pid"]}
            for rank, x in enumerate(workers)
        ]
        for repair in take_repairs(self.state):
            history.append(event("repaired", self.cursor.step, **asdict(repair)))
        history.append(event("workers", self.cursor.step, workers=roster))
        self._saved_step = group.run_on_rank0(lambda: self._start_writing(history), "run.attach")
        self.attempted, lifecycle.failed_at = self.cursor.step, None
        return True

    def commit(self, group: Group) -> None:
        """Commit, let rank 0 write the new records, and then let workers join or leave."""
        self.state.save()
        if self._writer is not None:
            self._writer.flush_journal()
        self.pause(group)

    def timed_save_is_due(self) -> bool:
        minutes = self._config.run.save_every_minutes
        return minutes > 0 and time.monotonic() - self._saved_time > 60 * minutes

    def save_if_owed(self, group: Group) -> None:
        """Also makes up for a save that was lost with its writer."""
        if self.progress.save_wanted > self._saved_step:
            self.save(group, wait=False)

    def save(self, group: Group, *, wait: bool = True, as_best: bool = False) -> None:
        self.level_statistics(group)
        group.run_on_rank0(lambda: self._write_checkpoint(wait=wait, as_best=as_best), "run.save")
        self._saved_step, self._saved_time = self.cursor.step, time.monotonic()

    def save_alone(self) -> None:
        """For workers that can form no group any more. The first that is intact does it."""
        self._stop_writing()
        if self._lease is None or self.progress.identity is None or not is_intact(self.state):
            return
        if (own := self._lease.claim()) is not None:
            self._lease = own
            self._start_writing([])
            self._write_checkpoint(wait=True, as_best=False)
            self._stop_writing()
            own.release()

    def pause(self, group: Group) -> None:
        """Let workers join or leave. One that is told to go may be the first of many, so save."""

        def save() -> None:
            self.save(group)
            log.info("Saved step %d.", self.cursor.step)

        pause(before_leaving=save)

    @torch.no_grad()
    def level_statistics(self, group: Group) -> None:
        """Batch norm's running statistics differ between workers. All take rank 0's."""
        if (buffers := running_statistics(self._model.network)) and group.size > 1:
            for own, first in zip(
                buffers, group.run_on_rank0(lambda: buffers, "statistics"), strict=True
            ):
                own.copy_(first)

    def finish(self, group: Group) -> None:
        def note() -> None:
            assert self._writer is not None
            if not has_finished(self.run, self.cursor.step):
                self._writer.note(
                    event("finished", self.cursor.step, seconds=self.progress.seconds)
                )

        group.run_on_rank0(note, "run.finish")

    def close(self, *, job_ends: bool) -> None:
        try:
            self._stop_writing()
        finally:
            if self._lease is not None and job_ends and environment.speaks_for_the_job():
                self._lease.release()
                lease.remove_if_unused(self.run)

    def _write_checkpoint(self, *, wait: bool, as_best: bool) -> None:
        assert self._writer is not None
        state = {k: v for k, v in self.state.state_dict().items() if k != "job"}
        facts = {
            **self.cursor.state_dict(),
            "library": self._model.library,
            "scaler": state["scaler"],
            "run": self.progress.identity,
        }
        content = checkpoints.Content(state, facts, self._model.save_architecture)
        self._writer.save(self.cursor.step, content, wait=wait)
        if as_best:
            self._writer.mark_best(self.cursor.step)

    def _meet(self, group: Group) -> list[dict[str, Any]]:
        mine: dict[str, Any] = {
            "process": lease.describe_this_process(),
            "identity": self._identity,
            "attempted": self.attempted,
            "failed_seconds_ago": lifecycle.seconds_since_failure(),
        }
        workers = group.gather_values(mine, "run.workers")
        first = self.progress.identity or workers[0]["identity"]
        for worker in workers:
            theirs = worker["identity"]
            hosts = f"{workers[0]['process']['host']} and {worker['process']['host']}"
            if theirs["data"] != first["data"] or changed_settings(first, theirs):
                raise UserError(
                    f"workers on {hosts} have different data or settings. "
                    "Give every host the same files and flags."
                )
            libraries = describe_differences(self._identity["libraries"], theirs["libraries"])
            if libraries and group.rank == 0:
                log.warning("workers on %s have different libraries: %s", hosts, libraries)
        return workers

    def _take_lease(self, group: Group, processes: list[dict[str, Any]]) -> None:
        def take() -> int:
            if self._run_exists or self.progress.identity is not None:
                (self.run / layout.IDENTITY).stat()  # If it is not there, it is only away.
            else:
                self.run.mkdir(parents=True, exist_ok=True)
            return lease.take(self.run, self.state.job, processes)

        generation = group.run_on_rank0(lambda: write_patiently(self.run, take), "run.lease")
        renews = group.rank < _RENEWING_RANKS
        self._lease = lease.Lease(self.run, self.state.job, generation, renews=renews)
        sights = group.gather_integers([self._lease.is_visible()], "run.shared")
        if blind := [x["host"] for x, (seen,) in zip(processes, sights, strict=True) if not seen]:
            raise UserError(
                f"host {blind[0]} does not see what {processes[0]['host']} writes to {self.run}. "
                "Put --logs on storage that all hosts share."
            )

    def _start_over(self, state: Any) -> None:
        """As the job began. `attach` then opens the run anew, and loads its last checkpoint."""
        initial = independent_copy(self._initial)
        state.load_state_dict(initial | {"model": self._initial_weights(), "job": state.job})

    def _start_from(self, checkpoint: str | None, identity: dict[str, Any]) -> None:
        if checkpoint is not None:
            stored = write_patiently(self.run, lambda: checkpoints.read_state(Path(checkpoint)))
            self.state.load_state_dict(stored | {"job": self.state.job})
            if Path(checkpoint).resolve().parents[1] != self.run.resolve():
                self.journal.entries, self.progress.best = [], None  # They are the other run's.
        self.progress.identity = identity
        self.state.save()

    def _start_writing(self, history: list[layout.Record]) -> int:
        assert self._lease is not None and self.progress.identity is not None
        run_id = self.progress.identity["id"]
        self._writer = RunWriter(self.run, run_id, self._config.run, self._lease, self.journal)
        for record in history:
            self._writer.note(record)
        return max(map(layout.step_of, layout.checkpoint_folders(self.run)), default=0)

    def _stop_writing(self) -> None:
        writer, self._writer = self._writer, None
        try:
            if writer is not None:
                writer.close()
        finally:
            if self._lease is not None:
                self._lease.drop()
