"""A run's records, boiled down to what a page can show. Memory does not grow with the run."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hvdclip.config.parsing import read_yaml
from hvdclip.runs import layout
from hvdclip.runs.status import read_status

CURVES = ("loss", "grad_norm")
_POINTS = 1000
_BAD_SAMPLES_SHOWN = 100


@dataclass
class Span:
    """Consecutive steps. Its extremes keep a single spike visible in a run of any length."""

    step: int = 0
    count: int = 0
    total: float = 0.0
    low: float = float("inf")
    high: float = -float("inf")

    def add(self, step: int, value: float) -> None:
        self.step, self.count, self.total = step, self.count + 1, self.total + value
        self.low, self.high = min(self.low, value), max(self.high, value)


@dataclass
class SlowSpell:
    """Steps during which one worker was slow, with its lowest speed and its rows at that speed."""

    worker: dict[str, Any]
    start: int
    end: int | None = None
    """None if it lasts to the last record."""


@dataclass
class History:
    folder: Path
    label: str
    status: dict[str, Any]
    settings: dict[str, Any]
    curves: dict[str, dict[int, Span]] = field(default_factory=lambda: {x: {} for x in CURVES})
    sizes: list[tuple[int, int]] = field(default_factory=list)
    """(steps done, workers) at each change, and at the end."""
    seconds: Counter[str] = field(default_factory=Counter)
    faults: list[layout.Record] = field(default_factory=list)
    slow: list[SlowSpell] = field(default_factory=list)
    checkpoints: list[int] = field(default_factory=list)
    bad_samples: list[layout.Record] = field(default_factory=list)
    results: dict[str, dict[int, dict[str, float]]] = field(default_factory=dict)
    """By evaluator, then by step."""
    details: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Of each evaluator's last result."""


def read_history(run: Path, label: str) -> History:
    status = read_status(run)
    history = History(run, label, status, read_yaml(run / "config.yaml", "the run's settings"))
    width = 1 + status["step"] // _POINTS
    for record in layout.read_records(run, "metrics"):
        step = record["step"]
        for name, spans in history.curves.items():
            if record[name] is not None:
                spans.setdefault(step // width, Span()).add(step, record[name])
        if not history.sizes or history.sizes[-1][1] != record["world_size"]:
            history.sizes.append((step - 1, record["world_size"]))
        history.seconds.update(record["seconds"])
    history.sizes += [(status["step"], size) for _, size in history.sizes[-1:]]
    shown: dict[int, layout.Record] = {}
    spells: dict[tuple[str, int], SlowSpell] = {}
    for event in layout.read_records(run, "events"):
        if event["event"] in ("recovered", "resumed"):
            history.faults.append(event)
        elif event["event"] in ("slow_workers", "workers"):
            spells = _note_slow_workers(history, spells, event)
        elif event["event"] == "checkpoint":
            history.checkpoints.append(event["step"])
        elif event["event"] == "bad_sample" and len(shown) < _BAD_SAMPLES_SHOWN:
            shown.setdefault(event["id"], event)
    history.bad_samples = list(shown.values())
    for record in layout.read_records(run, "results"):
        history.results.setdefault(record["name"], {})[record["step"]] = record["metrics"]
        history.details[record["name"]] = record.get("details", {})
    return history


def _note_slow_workers(
    history: History, spells: dict[tuple[str, int], SlowSpell], event: layout.Record
) -> dict[tuple[str, int], SlowSpell]:
    """Takes and returns the spells that have not ended. A new group ends them all."""
    workers = event["workers"] if event["event"] == "slow_workers" else []
    lasting = {}
    for worker in workers:
        key = worker["host"], worker["pid"]
        if key not in spells:
            history.slow.append(SlowSpell(worker, event["step"]))
        spell = lasting[key] = spells.get(key) or history.slow[-1]
        spell.worker = min(spell.worker, worker, key=lambda x: x["speed"])
    for key in spells.keys() - lasting.keys():  # A resumed job may be at an earlier step.
        spells[key].end = max(spells[key].start, event["step"])
    return lasting
