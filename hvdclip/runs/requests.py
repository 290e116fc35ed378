"""Requests to the job that writes a run folder, made through files in it.

They need no network, and only who may write the folder can make one. The job takes a request by
renaming it, and its maker withdraws it by deleting it, so exactly one of the two happens.
"""

from __future__ import annotations

import contextlib
import json
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdclip.atomic import write_text
from hvdclip.errors import JobStop, UserError
from hvdclip.runs import layout, lease
from hvdclip.runs.files import read_versioned

FORMAT_VERSION = 1
STOPPED_ON_REQUEST = "stopped by `hvdclip stop`. The same command continues."

_POLL_SECONDS = 0.5
# A launcher that has no workers holds no lease, but answers at once.
_SECONDS_TO_ANSWER = {True: 90, False: 3}
_SECONDS_TO_LAPSE = 600  # For one whose maker was killed, which must not stop a later job.


@dataclass(frozen=True)
class Request:
    workers: int | None = None
    """How many the job is to have. None stops it."""


def ask(run: Path, request: Request) -> str | None:
    """The job's answer. Raises its refusal."""
    if not (run / "workers").is_dir():
        layout.read_identity(run)
    path = run / "requests" / f"{secrets.token_hex(8)}.request"
    try:
        path.parent.mkdir(exist_ok=True)
        write_text(path, json.dumps({"format_version": FORMAT_VERSION, **vars(request)}))
        answer = _await_answer(run, path)
    except OSError as error:
        raise UserError(f"cannot write {path.parent}: {error.strerror}. Ask its owner.") from None
    finally:
        with contextlib.suppress(OSError):
            for file in path.parent.glob(f"{path.stem}.*"):
                file.unlink()
            path.parent.rmdir()
    if answer["is_refusal"]:
        raise UserError(answer["message"])
    return answer["message"]


def _await_answer(run: Path, path: Path) -> dict[str, Any]:
    start, answer = time.monotonic(), path.with_suffix(".answer")
    while answer not in path.parent.iterdir():  # A listing gets past NFS's cache of absent names.
        is_held, waited = lease.is_held(run), time.monotonic() - start
        if waited > _SECONDS_TO_ANSWER[is_held] and (path.exists() or waited > 120):
            if is_held:
                raise JobStop(f"the job of {run} does not answer. Try again, or signal it.")
            raise UserError(f"no job is training {run}. If one is starting up, ask again soon.")
        time.sleep(0.1)
    return json.loads(answer.read_bytes())


class RequestWatcher:
    """Calls `answer` in a thread of its own. A `UserError` from it refuses the request."""

    def __init__(
        self, run: Callable[[], Path | None], answer: Callable[[Request], str | None]
    ) -> None:
        self._run, self._answer, self._closed = run, answer, threading.Event()
        self._thread = threading.Thread(target=self._watch, name="requests", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_POLL_SECONDS)  # No longer: it may be stuck on the storage.

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            with contextlib.suppress(OSError):  # The storage may be away, or the request withdrawn.
                run = self._run()
                if run and run / "requests" in run.iterdir():  # Listed for NFS's sake, as above.
                    for path in run.glob("requests/*.request"):
                        self._take(path.rename(path.with_suffix(".taken")))

    def _take(self, path: Path) -> None:
        if time.time() - path.stat().st_mtime > _SECONDS_TO_LAPSE:
            return path.unlink()
        try:
            workers = read_versioned(path, FORMAT_VERSION)["workers"]
            request = Request(None if workers is None else int(workers))
            answer = {"is_refusal": False, "message": self._answer(request)}
        except (ValueError, KeyError, TypeError) as error:
            answer = {"is_refusal": True, "message": str(error)}
        write_text(path.with_suffix(".answer"), json.dumps(answer))
