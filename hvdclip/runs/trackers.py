"""Mirrors the records to TensorBoard and Weights & Biases, as one unbroken series for each run."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import logging
import time
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from hvdclip.errors import UserError, describe_error, unknown_name
from hvdclip.runs.background_tracker import RETRY_SECONDS, BackgroundTracker, Point
from hvdclip.runs.layout import Record
from hvdclip.runs.records import Journal

log = logging.getLogger(__name__)

Entry = tuple[str, int, str]


class Trackers:
    """One worker's trackers for a whole job. None of their failures reaches the caller."""

    def __init__(self, run: Path, report_to: str) -> None:
        self._run, self._report_to = run, report_to
        self._board: TensorBoardTracker | None = None
        self._board_retry: float | None = None
        self._service: BackgroundTracker | None = None

    def begin(self, run_id: str, generation: int, journal: Journal, new: Container[str]) -> None:
        """On rank 0 of each group. `new` holds the journal's lines that nobody had written."""
        kinds, self._generation, self._journal = destinations(self._report_to), generation, journal
        if TensorBoardTracker in kinds:
            self._rewind_board()
        if WandbTracker in kinds:
            connect = functools.partial(WandbTracker, self._run, run_id)
            self._service = self._service or BackgroundTracker("Weights & Biases", connect)
            self._service.add(_points([x for x in journal.entries if x[2] in new]))

    def add(self, entries: Sequence[Entry]) -> None:
        points = _points(entries)
        if self._service is not None:
            self._service.add(points)
        if self._board_retry is not None and time.monotonic() > self._board_retry:
            self._rewind_board()
        elif self._board is not None:
            try:
                for point in points:
                    self._board.add(*point)
            except Exception:
                self._rewind_board()

    def close(self, *, wait: bool) -> None:
        self._close_board()
        service, self._service, self._board_retry = self._service, None, None
        if service is not None:
            service.close(wait=wait)

    def _rewind_board(self) -> None:
        """A new file replaces all that earlier ones hold of the journal's steps."""
        self._close_board()
        try:
            self._board = TensorBoardTracker(self._run, self._generation, self._journal.first_step)
            for point in _points(self._journal.entries):
                self._board.add(*point)
            self._board_retry = None
        except Exception as error:
            self._close_board()
            if self._board_retry is None:
                log.warning("TensorBoard failed, and training goes on: %s", describe_error(error))
            self._board_retry = time.monotonic() + RETRY_SECONDS

    def _close_board(self) -> None:
        board, self._board = self._board, None
        if board is not None:
            with contextlib.suppress(OSError):
                board.close()


def _points(entries: Sequence[Entry]) -> list[Point]:
    records = [(kind, step, json.loads(line)) for kind, step, line in entries]
    return [(step, x["time"], found) for kind, step, x in records if (found := scalars_of(kind, x))]


def scalars_of(kind: str, record: Record) -> dict[str, float]:
    if kind == "results":
        found = {f"val/{name}": value for name, value in record["metrics"].items()}
    elif kind == "metrics":
        found = {f"train/{x}": record[x] for x in ("loss", "grad_norm", "lr", "logit_scale")}
        found |= {f"time/{phase}": value for phase, value in record["seconds"].items()}
        found["train/samples_per_second"] = record["samples"] / sum(record["seconds"].values())
        found["cluster/world_size"] = record["world_size"]
    else:
        found = {}
    return {tag: value for tag, value in found.items() if isinstance(value, int | float)}


class TensorBoardTracker:
    """Its own small writer, because SummaryWriter names its files by host, which would put a new
    rank 0's file out of order, and keeps events in a thread that a kill takes along."""

    def __init__(self, run: Path, generation: int, first_step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = run / "tensorboard"
        folder.mkdir(exist_ok=True)
        self._event = event_pb2.Event
        name = f"events.out.tfevents.{generation:010d}"
        if earlier := len(list(folder.glob(f"{name}*"))):  # The storage has failed under them.
            name += f".{earlier:04d}"
        self._writer = RecordWriter((folder / name).open("wb"))
        self._write(self._event(wall_time=time.time(), file_version="brain.Event:2"))
        # Readers drop what earlier files hold from this step on.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._write(self._event(wall_time=time.time(), step=first_step, session_log=start))

    def add(self, step: int, wall_time: float, scalars: dict[str, float]) -> None:
        event = self._event(wall_time=wall_time, step=step)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._write(event)

    def close(self) -> None:
        self._writer.close()

    def _write(self, event: Any) -> None:
        self._writer.write(event.SerializeToString())
        self._writer.flush()


class WandbTracker:
    """Every rank 0 of a run resumes one W&B run, plotted against our step and not W&B's own.

    It cannot take points back: steps redone after a resume appear twice, with equal values.
    """

    def __init__(self, run: Path, run_id: str) -> None:
        import wandb

        settings = wandb.Settings(console="off", silent=True)
        self._run = wandb.init(id=run_id, name=run.name, dir=run, resume="allow", settings=settings)
        self._run.define_metric("*", step_metric="step")

    def add(self, step: int, wall_time: float, scalars: dict[str, float]) -> None:
        self._run.log({"step": step, **scalars})

    def close(self) -> None:
        self._run.finish()


_DESTINATIONS = {"tensorboard": TensorBoardTracker, "wandb": WandbTracker}


def destinations(report_to: str) -> list[Any]:
    """The classes that `--report-to` names."""
    words = [x.strip() for x in report_to.split(",")]
    names = [x for word in words for x in (_DESTINATIONS if word in ("both", "all") else [word])]
    names = [name for name in dict.fromkeys(names) if name not in ("", "none")]
    for name in names:
        if name not in _DESTINATIONS:
            raise unknown_name("--report-to destination", name, [*_DESTINATIONS, "both", "none"])
        if importlib.util.find_spec(name) is None:
            raise UserError(f"--report-to {name} needs that package. Run `pip install {name}`.")
    return [_DESTINATIONS[name] for name in names]
