"""Mirrors the records to TensorBoard and Weights & Biases, as one unbroken series for each run."""

from __future__ import annotations

import importlib.util
import time
from pathlib import Path
from typing import Any, Protocol

from hvdclip.errors import UserError, unknown_name
from hvdclip.runs.layout import Record


class Tracker(Protocol):
    rewinds: bool
    """Whether it forgets all from `first_step` on, and so needs those records again."""

    def add(self, step: int, wall_time: float, scalars: dict[str, float]) -> None: ...

    def close(self) -> None: ...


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

    rewinds = True

    def __init__(self, run: Path, generation: int, first_step: int, run_id: str) -> None:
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

    rewinds = False

    def __init__(self, run: Path, generation: int, first_step: int, run_id: str) -> None:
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
