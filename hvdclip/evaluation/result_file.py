"""The JSON file of a job's results, which also tells a later job what is done."""

from __future__ import annotations

import functools
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hvdclip.errors import UserError
from hvdclip.evaluation import results
from hvdclip.evaluation.results import FORMAT_VERSION, Result
from hvdclip.textfiles import read_text

UNFINISHED = "unfinished"
_MOST_MB = 2048
_QUICK_WRITE_SECONDS = 0.5
_WORK_PER_WRITE = 10


def read_results(path: Path) -> tuple[list[Result], dict[str, Any]]:
    """The one or several results in a file of ours or of CLIP_benchmark's, and what it says is
    `unfinished`."""
    try:
        content = json.loads(read_text(path, "the result file", _MOST_MB))
        if content.get("format_version", 0) > FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {content['format_version']}, and this hvdclip reads up "
                f"to {FORMAT_VERSION}. Upgrade hvdclip."
            )
        found = content.get("results", [content])
        if found and all({"dataset", "model", "task", "metrics"} <= x.keys() for x in found):
            return list(found), dict(content.get(UNFINISHED, {}))
    except UserError:
        raise
    except (ValueError, AttributeError, TypeError, RecursionError):
        pass
    raise UserError(
        f"{path} is damaged, or holds no results. Give the --output of `hvdclip eval` or `probe`."
    )


def several(done: Sequence[Result]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "results": list(done)}


class StudyFile:
    """For rank 0. It holds several results."""

    def __init__(self, path: Path) -> None:
        self._path, self._next_write = path, 0.0

    @functools.cached_property
    def _earlier(self) -> dict[str, Result]:
        try:
            found, unfinished = read_results(self._path) if self._path.is_file() else ([], {})
        except UserError:
            return {}
        return {x["digest"]: x for x in found + unfinished.get("earlier", []) if "digest" in x}

    def earlier(self, digest: str | None) -> Result | None:
        return self._earlier.get(digest or "")

    def write_unfinished(self, done: Sequence[Result], total: int) -> None:
        """Earlier results stay in it, in case this job too stops before it reaches them."""
        if (start := time.monotonic()) < self._next_write:
            return
        reached = {result.get("digest") for result in done}
        earlier = [x for digest, x in self._earlier.items() if digest not in reached]
        unfinished = {"missing": total - len(done), "earlier": earlier}
        results.write_json(self._path, several(done) | {UNFINISHED: unfinished})
        # Or the writing of a large study would take time that grows with its square.
        if (seconds := time.monotonic() - start) > _QUICK_WRITE_SECONDS:
            self._next_write = time.monotonic() + _WORK_PER_WRITE * seconds
