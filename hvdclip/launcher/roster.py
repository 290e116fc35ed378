"""What the launcher knows of its workers. The server's threads and the main loop share it."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from pathlib import Path

from hvdclip.clock import AwakeClock
from hvdclip.launcher.backends.base import Slot
from hvdclip.launcher.link import HostLink
from hvdclip.launcher.process import WorkerProcess


@dataclass(eq=False)
class Worker:
    number: int
    name: str
    """Its host name to Horovod: new for each process, so that no death takes another along."""
    slot: Slot
    link: HostLink
    process: WorkerProcess
    heard: float
    """Like every time here, by the roster's clock."""
    asking_since: float | None = None
    """It waits for a rank: a joiner that is warm, or a member between two groups."""
    member: bool = False
    progress_at_joining: int = 0
    leaving: bool = False
    kill_reason: str | None = None
    """Why the launcher killed it."""
    stop_message: tuple[int, str] | None = None
    """The exit code and message with which it stops the job."""
    has_finished: bool = False

    def __str__(self) -> str:
        return f"worker {self.number} on {self.slot[0]}"


class Roster:
    """Hold `changed` to touch anything here."""

    def __init__(self, beat_seconds: float) -> None:
        """`beat_seconds` is the longest that a heartbeat is held."""
        self.changed = threading.Condition()
        self.now = AwakeClock(longest_gap=0.25)
        self.workers: dict[str, Worker] = {}
        self.generation = 0
        self.progress = 0
        """The most that any worker has reported. See `Position.progress`."""
        self.hosts_changed = False
        self.peer_lost = False
        self.stopping = False
        self.closed = False
        self.run: Path | None = None
        """The folder of the run that the workers train."""
        self._beat_seconds = beat_seconds
        self._published: object = None

    @property
    def members(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.member]

    @property
    def asking(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.asking_since is not None]

    def publish(self) -> None:
        """Wake the waiting requests if there is anything new for them."""
        flags = self.generation, self.hosts_changed, self.peer_lost, self.stopping, self.closed
        news = flags, [(name, worker.leaving) for name, worker in self.workers.items()]
        if news != self._published:
            self._published = news
            self.changed.notify_all()

    def heartbeat(
        self, name: str, seen: int, leaving: bool, progress: int
    ) -> dict[str, int] | None:
        """Waits a while for other news than edition `seen`. None for a worker that is not ours."""
        with self.changed:
            if (worker := self.workers.get(name)) is None:
                return None
            worker.heard = self.now()
            worker.leaving |= leaving
            self.progress = max(self.progress, progress)
            self.changed.wait_for(
                lambda: name not in self.workers or self._news_for(worker)["edition"] != seen,
                # The more workers there are, the less often each needs to be heard.
                min(self._beat_seconds, max(2, len(self.workers) / 8)),
            )
            return self._news_for(worker)

    def _news_for(self, worker: Worker) -> dict[str, int]:
        """Its edition changes only with its content, so what concerns one worker wakes only it."""
        flags = {
            "member": worker.member,
            "leave": worker.leaving,
            "hosts_changed": self.hosts_changed,
            "peer_lost": self.peer_lost,
            "stopping": self.stopping,
        }
        edition = self.generation
        for flag in flags.values():
            edition = 2 * edition + flag
        return {"edition": edition, "generation": self.generation, **flags}

    def await_rank(self, name: str) -> bool:
        """Whether this worker is in the next group. Blocks until that is known."""
        with self.changed:
            if (worker := self.workers.get(name)) is None:
                return False
            worker.asking_since = self.now()
            self.changed.wait_for(
                lambda: worker.asking_since is None or self.closed or name not in self.workers
            )
            return worker.asking_since is None

    def on_run(self, name: str, run: Path) -> None:
        with self.changed:
            if name in self.workers:
                self.run = run

    def on_stop_message(self, name: str, exit_code: int, message: str) -> None:
        with self.changed:
            if (worker := self.workers.get(name)) is None:
                return
            if exit_code == 0:
                worker.has_finished = True
            else:
                worker.stop_message = exit_code, message
