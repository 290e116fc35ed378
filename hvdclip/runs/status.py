"""A run's state at a glance, from its folder alone."""

from __future__ import annotations

import datetime
import itertools
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hvdclip.errors import UserError, describe_error
from hvdclip.runs import layout, lease
from hvdclip.runs.amendments import amendments_of, describe_changes, summary_of
from hvdclip.runs.tail import Tail


@dataclass
class _Events:
    counts: Counter[str] = field(default_factory=Counter)
    finished_step: int | None = None
    workers: list[dict[str, Any]] = field(default_factory=list)
    slow_workers: list[dict[str, Any]] = field(default_factory=list)

    def add(self, record: layout.Record) -> None:
        kind = record["event"]
        self.counts[kind] += 1
        self.counts["steps_redone"] += record.get("steps_redone", 0)
        if kind == "finished":
            self.finished_step = record["step"]
        elif kind == "workers":
            self.workers, self.slow_workers = record["workers"], []
        elif kind == "slow_workers":
            self.slow_workers = record["workers"]


@dataclass
class _Results:
    newest: dict[str, dict[str, Any]] = field(default_factory=dict)

    def add(self, record: layout.Record) -> None:
        self.newest[record["name"]] = record["metrics"]


class StatusReader:
    """Each `read` takes in only the records that are new."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._events = Tail(run / "events.jsonl", _Events)
        self._results = Tail(run / "results.jsonl", _Results)

    def read(self) -> dict[str, Any]:
        try:
            status = self._read()
            describe_status(status)  # A value of the wrong type must fail here, for this run alone.
        except UserError:
            raise
        except (OSError, LookupError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"the records in {self._run} cannot be read ({describe_error(error)}). Check the "
                "folder's permissions, or restore its files."
            ) from None
        return status

    def _read(self) -> dict[str, Any]:
        run = self._run
        is_held = lease.is_held(run)  # First, or a job that ends just now would seem stopped.
        identity, events = layout.read_identity(run), self._events.read()
        lines = itertools.islice(layout.read_backwards(run / "metrics.jsonl"), 50)
        recent = [x for x in (layout.parse_record(line) for _, line in lines) if x]
        last = recent[0] if recent else {"step": 0}
        finished = events.finished_step == identity["steps"]
        pace = sum(sum(x["seconds"].values()) for x in recent) / len(recent) if recent else None
        checkpoints = layout.checkpoint_folders(run)
        return {
            "run": str(run),
            "state": "finished" if finished else "running" if is_held else "stopped",
            "step": last["step"],
            "steps": identity["steps"],
            "loss": last.get("loss"),
            "last_step_time": last.get("time"),
            "samples_per_second": pace and identity["global_batch_size"] / pace,
            "seconds_left": pace and pace * (identity["steps"] - last["step"]),
            "workers": events.workers,
            "slow_workers": events.slow_workers,
            "recoveries": events.counts["recovered"],
            "repairs": events.counts["repaired"],
            "wrong_arithmetic": events.counts["wrong_arithmetic"],
            "resumes": events.counts["resumed"],
            "steps_redone": events.counts["steps_redone"],
            "bad_samples": events.counts["bad_sample"],
            "amendments": [summary_of(x) for x in amendments_of(identity)],
            "last_checkpoint": str(checkpoints[-1]) if checkpoints else None,
            "results": dict(self._results.read().newest),
        }


def read_status(run: Path) -> dict[str, Any]:
    return StatusReader(run).read()


def describe_status(status: dict[str, Any]) -> str:
    progress = _progress(status)
    if status["last_step_time"] and status["state"] != "finished":
        ago = time.time() - status["last_step_time"]
        left = describe_span(status["seconds_left"])
        progress += f", {left} left; last step {describe_span(ago)} ago"
    hosts = Counter(worker["host"] for worker in status["workers"])
    rows = {
        "run": f"{status['run']} ({status['state']})",
        "progress": progress,
        "workers": ", ".join(f"{count} on {host}" for host, count in hosts.items()) or "none yet",
        "slow": "\n".join(map(_describe_slow, status["slow_workers"])),
        "faults": f"{status['recoveries']} recovered, {status['resumes']} resumed, "
        f"{status['steps_redone']} step(s) redone, {status['bad_samples']} bad sample(s)",
        "checkpoint": status["last_checkpoint"] or "none yet",
        "amended": "\n".join(
            f"after step {x['step']:,}: {describe_changes(x['changes'])}"
            for x in status["amendments"]
        ),
    }
    rows = {name: text for name, text in rows.items() if text}
    if status["repairs"]:
        rows["repairs"] = f"workers differed {status['repairs']} time(s); events.jsonl says which"
    if wrong := status["wrong_arithmetic"]:
        rows["arithmetic"] = f"{wrong} check(s) found wrong numbers; events.jsonl says whose"
    for name, metrics in status["results"].items():
        rows[name] = ", ".join(f"{k} {v:.4g}" for k, v in metrics.items() if isinstance(v, float))
    width = max(11, *map(len, rows))
    lines = (f"{name:<{width}} {text}" for name, text in rows.items())
    return "\n".join(line.replace("\n", "\n" + " " * (width + 1)) for line in lines)


def describe_briefly(status: dict[str, Any]) -> str:
    """One line, which stays the same while the run does."""
    heading = f"{status['run']} ({status['state']})"
    if "error" in status:
        return heading
    slow = "".join(f"; slow: {_describe_slow(x)}" for x in status["slow_workers"])
    return f"{heading}: {_progress(status)}, {len(status['workers'])} worker(s){slow}"


def describe_span(seconds: float) -> str:
    longest = datetime.timedelta.max.days * 86400
    return str(datetime.timedelta(seconds=min(max(0, round(seconds)), longest)))


def _progress(status: dict[str, Any]) -> str:
    progress = f"step {status['step']:,} of {status['steps']:,}"
    if status["loss"] is not None:
        progress += f", loss {status['loss']:.4f}, {status['samples_per_second']:,.0f} samples/s"
    return progress


def _describe_slow(worker: dict[str, Any]) -> str:
    return (
        f"rank {worker['rank']} on {worker['host']} (pid {worker['pid']}) runs at "
        f"{worker['speed']:.0%} of the usual speed, and takes {worker['rows']:,} rows"
    )
