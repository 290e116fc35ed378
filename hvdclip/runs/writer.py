"""Everything that rank 0 writes into the run folder, for one generation of workers."""

from __future__ import annotations

import contextlib
import logging
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from hvdclip.atomic import atomic_path, flush_to_disk
from hvdclip.cgroups import available_memory
from hvdclip.distributed import trees
from hvdclip.runs import checkpoints, layout, records
from hvdclip.runs.files import retry_on_outage
from hvdclip.runs.lease import Lease, Superseded
from hvdclip.runs.trackers import Trackers

log = logging.getLogger(__name__)


class RunWriter:
    def __init__(
        self,
        run: Path,
        run_id: str,
        lease: Lease,
        journal: records.Journal,
        trackers: Trackers,
        *,
        keep_checkpoints: int,
    ) -> None:
        self._run, self._run_id = run, run_id
        self._trackers, self._keep_checkpoints = trackers, keep_checkpoints
        self._lease, self._journal = lease, journal
        self._background = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[None] | None = None
        self._appending = threading.Lock()
        self._last_written: tuple[str, int, str] | None = None
        self._write(run, self._clear_leftovers)
        self._write(run, self._reconcile)

    def flush_journal(self) -> None:
        """Write the committed records that are not yet in the files."""
        if self._saving is not None and self._saving.done():
            self.finish_saving()
        entries = self._journal.entries
        written = entries.index(self._last_written) + 1 if self._last_written in entries else 0
        if not (fresh := entries[written:]):
            return
        try:
            self._lease.check()
            for kind in {of for of, _, _ in fresh}:
                self._append(kind, [line for of, _, line in fresh if of == kind])
            self._trackers.add(fresh)
            self._last_written = fresh[-1]
        except OSError:  # Any part of it may have been written.
            self._write(f"the records in {self._run}", self._reconcile)

    def note(self, record: layout.Record) -> None:
        """Add to the job's history in `events.jsonl`."""
        line = records.to_line(record)
        self._write(self._run / "events.jsonl", lambda: self._append("events", [line]))

    def save(self, path: Path, content: checkpoints.Content, *, wait: bool) -> None:
        """Write this checkpoint unless it exists; without `wait`, while training goes on."""
        self.finish_saving()
        if path.exists():
            return
        size = sum(tensor.nbytes for tensor in trees.flatten(content.state)[1])
        if wait or 2 * size > available_memory():
            self._write_checkpoint(path, content)
        else:
            content = replace(content, state=trees.copy_to_cpu(content.state))
            self._saving = self._background.submit(self._write_checkpoint, path, content)

    def is_saving(self) -> bool:
        return self._saving is not None and not self._saving.done()

    def finish_saving(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def mark_best(self, checkpoint: Path) -> None:
        def write() -> None:
            with atomic_path(layout.best_path(self._run), fsync=False) as link:
                link.symlink_to(checkpoint.name)

        self._write(layout.best_path(self._run), write)

    def close(self) -> None:
        try:
            with contextlib.suppress(Superseded):
                self.finish_saving()
        finally:
            self._background.shutdown()

    def _write(self, what: str | Path, write: Callable[[], None]) -> None:
        def attempt() -> None:
            self._lease.check()
            write()

        retry_on_outage(what, attempt)

    def _clear_leftovers(self) -> None:
        for pattern in ("checkpoints/.step_*", "checkpoints/.start.*"):
            for leftover in self._run.glob(pattern):
                shutil.rmtree(leftover, ignore_errors=True)
        for link in self._run.glob("checkpoints/.best*"):
            link.unlink(missing_ok=True)

    def _reconcile(self) -> None:
        """Bring the records and the trackers in sync with the journal."""
        run, journal = self._run, self._journal
        if lost := records.lost_steps(run, journal):
            log.warning(
                f"{run}/metrics.jsonl has lost its lines for steps {lost[0]:,} to {lost[-1]:,}. "
                "The weights are unharmed."
            )
        with self._appending:
            missing = {x for kind in records.KINDS for x in records.reconcile(run, kind, journal)}
        self._trackers.begin(self._run_id, self._lease.generation, journal, missing)
        self._last_written = journal.entries[-1] if journal.entries else None

    def _write_checkpoint(self, path: Path, content: checkpoints.Content) -> None:
        step, start = content.metadata["step"], time.monotonic()

        def write() -> None:
            for kind in records.KINDS:  # A resume cuts records back, but cannot fill them in.
                self._append(kind, [])
                flush_to_disk(self._run / f"{kind}.jsonl")
            if not path.exists():
                checkpoints.write(path, content, self._lease.check)
            checkpoints.prune(self._run, self._keep_checkpoints)

        self._write(f"the checkpoint {path}", write)
        seconds = round(time.monotonic() - start, 3)
        self.note(
            records.event("checkpoint", step, path=f"checkpoints/{path.name}", seconds=seconds)
        )

    def _append(self, kind: str, lines: list[str]) -> None:
        with self._appending:
            records.append(self._run, kind, lines)
