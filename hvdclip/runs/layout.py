"""What lies where in a run folder, and how to read it without torch."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hvdclip.errors import UserError
from hvdclip.runs.files import read_versioned

FORMAT_VERSION = 2
IDENTITY = "run.json"
CONFIG = "config.yaml"

Record = dict[str, Any]


def version_for(identity: Mapping[str, Any]) -> int:
    """Of a run's folder and checkpoints. A reader of version 1 would ignore amendments, and go on
    with other batches and learning rates. It can still open any run that has none."""
    return 2 if identity.get("amendments") else 1


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step:08d}"


def start_path(run: Path) -> Path:
    """The checkpoint of step 0, which is never pruned, and from which no job continues."""
    return run / "checkpoints" / "start"


def best_path(run: Path) -> Path:
    """A link to a checkpoint."""
    return run / "checkpoints" / "best"


def checkpoint_folders(run: Path) -> list[Path]:
    """The published ones, oldest first."""
    found = (x for x in run.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", x.name))
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step_"))


def read_identity(run: Path) -> dict[str, Any]:
    try:
        return read_versioned(run / IDENTITY, FORMAT_VERSION)
    except UserError:
        raise
    except (OSError, ValueError) as error:
        raise UserError(
            f"{run} is not a run folder: {IDENTITY} cannot be read "
            f"({getattr(error, 'strerror', error)}). Give the folder LOGS/NAME of a training run."
        ) from None


def has_begun(run: Path) -> bool:
    """Until a step or an amendment has been recorded, there is nothing to lose."""
    if checkpoint_folders(run) or last_record(run, "metrics"):
        return True
    with contextlib.suppress(UserError):
        return bool(read_identity(run).get("amendments"))
    return False


def read_records(run: Path, kind: str) -> Iterator[Record]:
    """The lines of `metrics`, `events` or `results`, less one that is still being written."""
    path = run / f"{kind}.jsonl"
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(parse_record, file))


def read_backwards(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each line with its offset, last first. A week of records is never read to find their end."""
    if not path.exists():
        return
    with path.open("rb") as file:
        position, rest = file.seek(0, 2), b""
        while position > 0:
            size = min(position, 1 << 16)
            position = file.seek(position - size)
            rest = file.read(size) + rest
            lines = rest.splitlines(keepends=True)
            offset = position + len(rest)
            rest = lines.pop(0) if position > 0 and lines else b""
            for line in reversed(lines):
                offset -= len(line)
                yield offset, line


def last_record(run: Path, kind: str) -> Record | None:
    records = (parse_record(line) for _, line in read_backwards(run / f"{kind}.jsonl"))
    return next(filter(None, records), None)


def parse_record(line: bytes) -> Record | None:
    """None for a torn line."""
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return (
        record if line.endswith(b"\n") and isinstance(record, dict) and "step" in record else None
    )
