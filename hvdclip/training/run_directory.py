"""The job's hold on its run folder: the lease, and rank 0's writer. Each group takes it anew."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hvdclip.distributed.group import Group
from hvdclip.elastic import environment
from hvdclip.errors import UserError
from hvdclip.runs import checkpoints, layout, lease
from hvdclip.runs.files import retry_on_outage
from hvdclip.runs.records import event
from hvdclip.runs.trackers import Trackers
from hvdclip.runs.writer import RunWriter
from hvdclip.training.resume.opening import Opening, has_finished
from hvdclip.training.state import TrainState

_RENEWING_RANKS = 4


class RunDirectory:
    """Every worker must call each method that takes a group."""

    processes: Sequence[dict[str, Any]] = ()
    """Those of the group that took the lease last, by rank."""

    def __init__(
        self,
        path: Path,
        state: TrainState,
        open_run: Callable[[int], Opening],
        *,
        exists: bool,
        report_to: str,
        keep_checkpoints: int,
    ) -> None:
        """Rank 0 calls `open_run` with the number of workers, once it has the lease."""
        self.path, self._state, self._open_run, self._exists = path, state, open_run, exists
        self._trackers, self._keep_checkpoints = Trackers(path, report_to), keep_checkpoints
        self._lease: lease.Lease | None = None
        self._writer: RunWriter | None = None

    def take_lease(self, group: Group, processes: Sequence[dict[str, Any]]) -> None:
        path, job, self.processes = self.path, self._state.job, processes

        def take() -> int:
            if self._exists or self._state.progress.identity is not None:
                (path / layout.IDENTITY).stat()  # If it is not there, it is only away.
            else:
                path.mkdir(parents=True, exist_ok=True)
            return lease.take(path, job, processes)

        generation = group.run_on_rank0(lambda: retry_on_outage(path, take), "run.lease")
        self._lease = lease.Lease(path, job, generation, renews=group.rank < _RENEWING_RANKS)
        sights = group.gather_integers([self._lease.is_visible()], "run.shared")
        if blind := [x["host"] for x, (seen,) in zip(processes, sights, strict=True) if not seen]:
            raise UserError(
                f"host {blind[0]} does not see what {processes[0]['host']} writes to {path}. "
                "Put --logs on storage that all hosts share."
            )

    def open(self, group: Group) -> Opening:
        def attempt() -> dict[str, Any]:
            assert self._lease is not None
            self._lease.check()
            try:
                return vars(self._open_run(group.size))
            finally:
                self._lease.check()  # What was read during an outage says nothing about the run.

        return Opening(
            **group.run_on_rank0(lambda: retry_on_outage(self.path, attempt), "run.open")
        )

    def start_writing(self, group: Group, history: Sequence[layout.Record]) -> int:
        """Brings the records in line with the state. Returns the last step that is saved."""
        if group.rank != 0:
            self._trackers.close(wait=False)
        return group.run_on_rank0(lambda: self._start_writing(history), "run.attach")

    def write_records(self) -> None:
        if self._writer is not None:
            self._writer.flush_journal()

    def note(self, record: layout.Record) -> None:
        if self._writer is not None:
            self._writer.note(record)

    def is_saving(self) -> bool:
        """Whether this worker is writing a checkpoint in the background."""
        return self._writer is not None and self._writer.is_saving()

    def write_checkpoint(
        self, path: Path, content: checkpoints.Content, *, wait: bool, as_best: bool
    ) -> None:
        """On the worker that writes."""
        assert self._writer is not None
        self._writer.save(path, content, wait=wait)
        if as_best:
            self._writer.mark_best(path)

    @contextlib.contextmanager
    def claimed_alone(self) -> Iterator[bool]:
        """Without a group. Yields True on the one worker that may then write."""
        self.stop_writing()
        if (own := self._lease and self._lease.claim()) is None:
            yield False
            return
        self._lease = own
        self._start_writing([])
        yield True
        self.stop_writing()
        own.release()

    def mark_finished(self, group: Group) -> None:
        step, seconds = self._state.cursor.step, self._state.progress.seconds

        def note() -> None:
            assert self._writer is not None
            if not has_finished(self.path, step):
                self._writer.note(event("finished", step, seconds=seconds))

        group.run_on_rank0(note, "run.finish")

    def describe_saved(self) -> str:
        return f"Step {self._state.cursor.step} is saved in {self.path}."

    def stop_writing(self) -> None:
        writer, self._writer = self._writer, None
        try:
            if writer is not None:
                writer.close()
        finally:
            if self._lease is not None:
                self._lease.drop()

    def close(self, *, job_ends: bool) -> None:
        try:
            self.stop_writing()
        finally:
            if self._lease is not None and job_ends and environment.speaks_for_the_job():
                self._lease.release()
                lease.remove_if_unused(self.path)
            self._trackers.close(wait=True)

    def _start_writing(self, history: Sequence[layout.Record]) -> int:
        identity = self._state.progress.identity
        assert self._lease is not None and identity is not None
        self._writer = RunWriter(
            self.path,
            identity["id"],
            self._lease,
            self._state.journal,
            self._trackers,
            keep_checkpoints=self._keep_checkpoints,
        )
        for record in history:
            self._writer.note(record)
        return max(map(layout.step_of, layout.checkpoint_folders(self.path)), default=0)


class NoRunDirectory(RunDirectory):
    """For training that has nowhere to write. It survives resets, but not the end of its job."""

    def __init__(self, state: TrainState, identity: dict[str, Any]) -> None:
        self.path, self._state, self._lease, self._writer = Path(), state, None, None
        self._identity, self._trackers = identity, Trackers(self.path, "none")

    def take_lease(self, group: Group, processes: Sequence[dict[str, Any]]) -> None:
        self.processes = processes

    def open(self, group: Group) -> Opening:
        return Opening(self._identity)

    def start_writing(self, group: Group, history: Sequence[layout.Record]) -> int:
        return 0

    def write_checkpoint(
        self, path: Path, content: checkpoints.Content, *, wait: bool, as_best: bool
    ) -> None:
        pass

    def mark_finished(self, group: Group) -> None:
        pass

    def describe_saved(self) -> str:
        return "Nothing is saved."
