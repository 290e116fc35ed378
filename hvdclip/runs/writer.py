"""Rank 0's pen: everything that one generation of workers writes into the run folder."""

from __future__ import annotations

import contextlib
import json
import shutil
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil

from hvdclip.config.training import RunConfig
from hvdclip.distributed import trees
from hvdclip.runs import checkpoints, curves, layout, records
from hvdclip.runs.files import flush_to_disk, writing
from hvdclip.runs.lease import Lease, Superseded


class RunWriter:
    def __init__(
        self, run: Path, run_id: str, config: RunConfig, lease: Lease, journal: records.Journal
    ) -> None:
        self._run, self._config, self._lease, self._journal = run, config, lease, journal
        self._background = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[None] | None = None
        self._appending = threading.Lock()
        with writing(run):
            lease.check()
            for leftover in run.glob("checkpoints/.step_*"):
                shutil.rmtree(leftover, ignore_errors=True)
            missing = {x for kind in records.KINDS for x in records.reconcile(run, kind, journal)}
            self._curves: list[curves.Curves] = [
                destination(run, lease.generation, journal.first_step, run_id)
                for destination in curves.destinations(config.report_to)
            ]
            for destination in self._curves:
                _plot(
                    destination,
                    [x for x in journal.entries if destination.rewinds or x[2] in missing],
                )
        self._last_written = journal.entries[-1] if journal.entries else None

    def flush_journal(self) -> None:
        """Write the committed records that are not yet in the files."""
        if self._saving is not None and self._saving.done():
            self.finish_saving()
        entries = self._journal.entries
        written = entries.index(self._last_written) + 1 if self._last_written in entries else 0
        if fresh := entries[written:]:
            for kind in records.KINDS:
                self._append(kind, [line for of, _, line in fresh if of == kind])
            with writing(self._run):
                for destination in self._curves:
                    _plot(destination, fresh)
            self._last_written = fresh[-1]

    def note(self, record: layout.Record) -> None:
        """Add to the job's history in `events.jsonl`."""
        self._append("events", [records.to_line(record)])

    def save(self, step: int, content: checkpoints.Content, *, wait: bool) -> None:
        """Write this step's checkpoint unless it exists; without `wait`, while training goes on."""
        self.finish_saving()
        if layout.checkpoint_path(self._run, step).exists():
            return
        size = sum(tensor.nbytes for tensor in trees.flatten(content.state)[1])
        if wait or 2 * size > psutil.virtual_memory().available:
            self._write_checkpoint(step, content)
        else:
            content = replace(content, state=trees.copy_to_cpu(content.state))
            self._saving = self._background.submit(self._write_checkpoint, step, content)

    def finish_saving(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()

    def mark_best(self, step: int) -> None:
        with writing(self._run / "checkpoints/best"):
            self._lease.check()
            link = self._run / "checkpoints/.best"
            link.unlink(missing_ok=True)
            link.symlink_to(layout.checkpoint_path(self._run, step).name)
            link.replace(link.with_name("best"))

    def close(self) -> None:
        try:
            with contextlib.suppress(Superseded):
                self.finish_saving()
        finally:
            self._background.shutdown()
            for destination in self._curves:
                with contextlib.suppress(OSError):
                    destination.close()

    def _write_checkpoint(self, step: int, content: checkpoints.Content) -> None:
        path, start = layout.checkpoint_path(self._run, step), time.monotonic()
        with writing(f"the checkpoint {path}"):
            try:
                for kind in records.KINDS:  # A resume cuts records back, but cannot fill them in.
                    flush_to_disk(self._run / f"{kind}.jsonl")
                checkpoints.write(path, content, self._lease.check)
            except OSError:
                self._lease.check()  # A successor clears away a half-written checkpoint.
                raise
            checkpoints.prune(self._run, self._config.keep_checkpoints)
        seconds = round(time.monotonic() - start, 3)
        self.note(
            records.event("checkpoint", step, path=f"checkpoints/{path.name}", seconds=seconds)
        )

    def _append(self, kind: str, lines: list[str]) -> None:
        if lines:
            with self._appending, writing(self._run / f"{kind}.jsonl"):
                self._lease.check()
                records.append(self._run, kind, lines)


def _plot(destination: curves.Curves, entries: list[tuple[str, int, str]]) -> None:
    for kind, step, line in entries:
        record = json.loads(line)
        if scalars := curves.scalars_of(kind, record):
            destination.add(step, record["time"], scalars)
