"""The run's JSON-lines files, kept exact through any fault."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hvdclip.runs.layout import Record, last_record, parse_record, read_backwards

KINDS = ("metrics", "events", "results")
_WINDOW = 32  # Steps. Generous, as a dying host may take writes in its page cache with it.


class Journal:
    """The records of the latest steps, as part of the committed state.

    Every worker holds them, so they outlive a rank 0 that dies between a commit and a write.
    """

    def __init__(self) -> None:
        self.first_step = 0
        self.entries: list[tuple[str, int, str]] = []

    def add(self, kind: str, record: Record) -> None:
        self.first_step = max(self.first_step, record["step"] - _WINDOW)
        self.entries = [entry for entry in self.entries if entry[1] >= self.first_step]
        self.entries.append((kind, record["step"], to_line(record)))

    def state_dict(self) -> dict[str, Any]:
        # One string is far quicker for a commit to copy than a hundred tuples.
        return {"first_step": self.first_step, "entries": json.dumps(self.entries)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.first_step = state["first_step"]
        self.entries = [tuple(entry) for entry in json.loads(state["entries"])]


def event(name: str, step: int, **details: Any) -> Record:
    return {"event": name, "step": step, "time": time.time(), **details}


def to_line(record: Record) -> str:
    return json.dumps(_strict(record)) + "\n"


def _strict(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def append(run: Path, kind: str, lines: Sequence[str]) -> None:
    # Closed each time, which is when a network file system shows a write to other hosts.
    with (run / f"{kind}.jsonl").open("a", encoding="utf-8") as file:
        file.write("".join(lines))


def append_event(run: Path, record: Record) -> None:
    """Before any writer has mended the file, whose last line may be torn."""
    _, last = next(read_backwards(run / "events.jsonl"), (0, b"\n"))
    append(run, "events", ["" if last.endswith(b"\n") else "\n", to_line(record)])


def lost_steps(run: Path, journal: Journal) -> range:
    """Those that a truncated `metrics.jsonl` lacks, and that the journal no longer holds."""
    last = (last_record(run, "metrics") or {"step": 0})["step"]
    return range(last + 1, journal.first_step if journal.entries else 0)


def reconcile(run: Path, kind: str, journal: Journal) -> list[str]:
    """Make the file's end agree with the journal: cut what is ahead of it, add what is missing.

    Returns the lines that were missing.
    """
    path = run / f"{kind}.jsonl"
    wanted = {_key(json.loads(line)): line for of, _, line in journal.entries if of == kind}
    cut: int | None = None
    kept: list[tuple[int, bytes]] = []
    for offset, line in read_backwards(path):
        record = parse_record(line)
        if record is None:
            cut = offset
        elif record.get("event") not in (None, "bad_sample"):
            kept.append((offset, line))  # The job's history stands, whatever is done again.
        elif record["step"] < journal.first_step:
            break
        elif wanted.pop(_key(record), None):
            kept.append((offset, line))
        else:
            cut = offset
    with path.open("ab") as file:
        if cut is not None:
            file.truncate(cut)
            file.write(b"".join(line for offset, line in reversed(kept) if offset > cut))
        file.write("".join(wanted.values()).encode())
    return list(wanted.values())


def _key(record: Record) -> tuple[Any, ...]:
    return record["step"], record.get("name"), record.get("id")
