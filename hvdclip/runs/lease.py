"""The right to write a run folder. It belongs to a job, and lapses when the job is gone.

`lease/` holds one numbered file. Each new group of workers creates the next number, which only one
can do, and so fences off both another job and a former rank 0 that thaws.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hvdclip.clock import AwakeClock
from hvdclip.errors import JobStop, UserError

_RENEWAL_SECONDS = 1
_LAPSE_SECONDS = 15


class Superseded(JobStop):
    """A newer group of workers, or another job, writes the run folder now."""


def describe_this_process() -> dict[str, Any]:
    pid = os.getpid()
    identity = {"namespace": _pid_namespace(), "started": _start_tick(pid)}
    return {"host": socket.gethostname(), "pid": pid, **identity}


def take(run: Path, job: str, workers: Sequence[dict[str, Any]]) -> int:
    """Called by one worker for its group, in a folder that exists. Returns the new generation."""
    folder = run / "lease"
    folder.mkdir(exist_ok=True)
    while True:
        current = _newest(folder)
        holder = _read(folder / str(current))
        # A call that failed in this very process may have left the lease unreleased.
        is_ours = holder.get("job") == job or describe_this_process() in holder.get("workers", [])
        if current and not is_ours and _is_held(folder, current, holder):
            first = (holder.get("workers") or [{"host": "unknown", "pid": "unknown"}])[0]
            raise UserError(
                f"another job is writing {run} (host {first['host']}, pid {first['pid']}). "
                "Stop it first, or choose another --name."
            )
        if _create(folder, current + 1, job, workers):
            return current + 1


def _create(folder: Path, generation: int, job: str, workers: Sequence[dict[str, Any]]) -> bool:
    try:
        with (folder / str(generation)).open("x") as file:
            json.dump({"job": job, "workers": list(workers)}, file)
    except FileExistsError:
        return False
    for stale in folder.iterdir():
        if stale.name.isdecimal() and int(stale.name) < generation:
            stale.unlink(missing_ok=True)
    return True


def is_held(run: Path) -> bool:
    """Whether a job is at work on it, judged at once, by this machine's clock if need be."""
    path = run / "lease" / str(_newest(run / "lease"))
    holder = _read(path)
    alive = _alive_here(holder)
    return alive if alive is not None else time.time() - (_renewal(path) or 0) < _LAPSE_SECONDS


def was_in_use(run: Path, seconds: float) -> bool:
    """Whether a job has renewed it that recently, and has not given it up since."""
    path = run / "lease" / str(_newest(run / "lease"))
    return bool(_read(path).get("job")) and time.time() - (_renewal(path) or 0) < seconds


def remove_if_unused(run: Path) -> None:
    """A job that is refused leaves no folder behind."""
    with contextlib.suppress(OSError):
        if {x.name for x in run.iterdir()} <= {"lease", "workers"} and not is_held(run):
            shutil.rmtree(run)


class Lease:
    """One worker's hold on a generation. A few workers renew it, so that it outlives rank 0."""

    def __init__(self, run: Path, job: str, generation: int, *, renews: bool) -> None:
        self.generation, self._job = generation, job
        self._path = run / "lease" / str(generation)
        self._dropped = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="lease", daemon=True)
        if renews:
            self._renewer.start()

    def is_visible(self) -> bool:
        """False if this host does not share the folder with rank 0's."""
        waited = AwakeClock()
        while waited() < _LAPSE_SECONDS:
            # NFS remembers that a name was absent until its folder is opened, and any folder on
            # the way may be new.
            for folder in reversed(self._path.absolute().parents):
                with contextlib.suppress(OSError):
                    os.scandir(folder).close()
            if _newest(self._path.parent) >= self.generation:
                return True
            time.sleep(0.1)
        return False

    def check(self) -> None:
        """Call it before each write. Raises OSError while the run folder is away."""
        folder = self._path.parent
        if _newest(folder) <= self.generation:
            with contextlib.suppress(ValueError):  # Another job is writing it at this moment.
                if json.loads(self._path.read_bytes())["job"] == self._job:
                    return
        raise Superseded(f"{folder.parent} has been taken over by another job.")

    def claim(self) -> Lease | None:
        """The next generation, for this worker alone. Only one worker of a group gets it."""
        with contextlib.suppress(OSError, Superseded):
            self.check()
            folder, generation = self._path.parent, self.generation + 1
            if _create(folder, generation, self._job, [describe_this_process()]):
                return Lease(folder.parent, self._job, generation, renews=True)
        return None

    def drop(self) -> None:
        self._dropped.set()
        if self._renewer.is_alive():
            self._renewer.join(_RENEWAL_SECONDS)  # No longer: it may be stuck on the storage.

    def release(self) -> None:
        """At the job's end, so that the next need not wait for the lapse."""
        self.drop()
        with contextlib.suppress(OSError, Superseded):
            self.check()
            self._path.write_text(json.dumps({"job": None, "workers": []}))

    def _renew(self) -> None:
        while not self._dropped.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(self._path)


def _is_held(folder: Path, generation: int, holder: dict[str, Any]) -> bool:
    """Watches for a renewal, as the clocks of two hosts cannot be compared."""
    path = folder / str(generation)
    first, start = _renewal(path), time.monotonic()
    while time.monotonic() - start < _LAPSE_SECONDS:
        alive = _alive_here(holder)
        if alive is False:
            return False
        # The workers of a job that was just killed may need a moment to follow it.
        if time.monotonic() - start > 3 and (alive or _renewal(path) != first):
            return True
        time.sleep(0.1)
    return False


def _alive_here(holder: dict[str, Any]) -> bool | None:
    """None if that cannot be told from this machine."""
    if "workers" not in holder or any(
        x["namespace"] != _pid_namespace() for x in holder["workers"]
    ):
        return None
    # The start time tells a process from a later one with its id.
    return any(_start_tick(x["pid"]) == x["started"] for x in holder["workers"])


def _start_tick(pid: int) -> str | None:
    """Not psutil's `create_time`, which moves whenever the system's clock is set."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] == "Z" else fields[19]


def _pid_namespace() -> str:
    """Equal for two processes only if each can see the other's process id."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/pid')}"


def _newest(folder: Path) -> int:
    return max((int(x.name) for x in folder.glob("*") if x.name.isdecimal()), default=0)


def _read(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}


def _renewal(path: Path) -> float | None:
    try:
        with path.open("rb") as file:  # Opening, unlike stat, gets past NFS's attribute cache.
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return None
