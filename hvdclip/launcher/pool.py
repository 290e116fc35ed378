"""Keeps a worker process in each slot: starts them, ends silent ones, and replaces the dead."""

from __future__ import annotations

import functools
import itertools
import logging
import math
import secrets
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdclip.distributed.timeouts import collective_timeout
from hvdclip.elastic import environment
from hvdclip.errors import Interrupted
from hvdclip.launcher.backends.base import Backend
from hvdclip.launcher.failures import Failures
from hvdclip.launcher.process import JobOutput, WorkerProcess
from hvdclip.launcher.roster import Roster, Slot, Worker

log = logging.getLogger(__name__)

# Loading torch's libraries from a slow file system keeps the heartbeat's thread from running.
_SILENCE_WHILE_STARTING = 180
_BLAME_FOR_A_KILL = 0.3


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """What all workers of a job are started with."""

    arguments: Sequence[str]
    env: Mapping[str, str]
    rendezvous: tuple[str, int]
    interface: str | None
    heartbeat_timeout: float
    logs: Path


class Pool:
    """Call its methods with the roster's lock held."""

    def __init__(self, spec: WorkerSpec, backends: Sequence[Backend], roster: Roster) -> None:
        self._spec, self._backends, self._roster = spec, backends, roster
        self._job = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._output = JobOutput()
        self._can_reach = functools.cache(self._can_reach_host)
        self._last_pause = -math.inf
        self.failures = Failures()

    def slots(self, listed: dict[str, int]) -> list[Slot]:
        return [(x, n) for x, count in listed.items() if self._can_reach(x) for n in range(count)]

    def fill(self, slots: list[Slot], most: int) -> None:
        """Also drains the workers whose slots are no longer listed."""
        workers, listed = self._roster.workers.values(), set(slots)
        for worker in list(workers):
            if worker.slot not in listed and worker.member:
                worker.leaving = True
            elif worker.slot not in listed:
                self.dismiss(worker)
        taken = {worker.slot for worker in workers}
        free = (x for x in slots if x not in taken and not self.failures.is_resting(x))
        for slot in itertools.islice(free, max(0, most - len(workers))):
            self._start(slot, sharing=min(most, sum(host == slot[0] for host, _ in slots)))

    def kill_the_silent(self) -> None:
        now, roster, limit = self._roster.now(), self._roster, self._spec.heartbeat_timeout
        if roster.members and all(now - x.heard > limit / 2 for x in roster.members):
            self._last_pause = now  # Nobody waits for them, and the job's state would go with them.
        waits = [now - x.asking_since for x in roster.members if x.asking_since is not None]
        others_give_up = max(waits, default=0) > max(limit, collective_timeout())
        for worker in roster.workers.values():
            allowed = limit
            if worker.member and now - self._last_pause < limit:
                allowed *= environment.PAUSED_HOST_FACTOR
            elif not worker.member and worker.asking_since is None:
                allowed = max(limit, _SILENCE_WHILE_STARTING)
            if now - worker.heard > allowed:
                worker.kill_reason = f"was silent for {now - worker.heard:.0f} s"
            elif worker.member and worker.asking_since is None and others_give_up:
                worker.kill_reason = f"kept the others waiting for {max(waits):.0f} s"
            if worker.kill_reason:
                worker.process.kill()

    def dismiss(self, worker: Worker) -> list[str]:
        del self._roster.workers[worker.name]
        return worker.process.reap()

    def on_exit(self, worker: Worker, code: int) -> None:
        """Take note of a worker that has ended before the job has."""
        tail, roster = self.dismiss(worker), self._roster
        roster.peer_lost |= worker.member
        if code == Interrupted.exit_code and not worker.stop_message:
            log.info("%s has left.", str(worker).capitalize())
            return
        blame = 1.0
        if worker.stop_message:
            cause = f"cannot join: {worker.stop_message[1].removeprefix('hvdclip: ')}"
        elif worker.kill_reason:
            cause, blame = f"{worker.kill_reason}, and was killed", _BLAME_FOR_A_KILL
        elif worker.process.backend.means_lost(code):
            cause = f"was lost: {tail[-1]}" if tail and not worker.member else "was lost"
            blame = 1 if roster.generation == 0 else _BLAME_FOR_A_KILL if worker.member else 0
        elif code < 0:
            cause = f"was ended by {signal.Signals(-code).name}"
            blame = _BLAME_FOR_A_KILL if -code in (signal.SIGKILL, signal.SIGTERM) else 1
        elif code == 0:
            cause = "exited with 0 before the work was done"
        else:
            cause = f"failed: {tail[-1] if tail else f'exit code {code}'}"
        log.warning("%s %s (log: %s)", worker, cause, worker.process.log_path)
        error = "\n".join([f"{worker} {cause}. The end of {worker.process.log_path}:", *tail])
        served = worker.member and roster.progress > worker.progress_at_joining
        self.failures.note(worker.slot, served=served, error=error, blame=blame)

    def _backend_for(self, host: str) -> Backend:
        return next(backend for backend in self._backends if backend.serves(host))

    def _can_reach_host(self, host: str) -> bool:
        if self._spec.rendezvous[0].startswith("127.") and self._backend_for(host).is_remote:
            log.warning(
                "%s is left out: this job began on loopback. Pass --network-interface.", host
            )
            return False
        return True

    def _start(self, slot: Slot, sharing: int) -> None:
        spec, number = self._spec, next(self._numbers)
        name = f"worker{number}-{secrets.token_hex(8)}"  # Who cannot guess it cannot speak for it.
        env = {
            **spec.env,
            environment.JOB: self._job,
            environment.SLOT: slot[1],
            environment.HEARTBEAT_TIMEOUT: spec.heartbeat_timeout,
            environment.FURTHEST_STEP: self._roster.progress,
            "HOROVOD_HOSTNAME": name,
            "HOROVOD_RANK": number,  # Until it has a real one; the first worker speaks for all.
            "HOROVOD_LOCAL_RANK": 0,
            "HOROVOD_ELASTIC": 1,
            "HOROVOD_CONTROLLER": "gloo",
            "HOROVOD_CPU_OPERATIONS": "gloo",
            "HOROVOD_GLOO_RENDEZVOUS_ADDR": spec.rendezvous[0],
            "HOROVOD_GLOO_RENDEZVOUS_PORT": spec.rendezvous[1],
            "HOROVOD_GLOO_TIMEOUT_SECONDS": math.ceil(max(30, spec.heartbeat_timeout)),
            "PYTHONUNBUFFERED": 1,
        }
        orders = {
            "arguments": list(spec.arguments),
            "env": {key: str(value) for key, value in env.items()},
            "interface": spec.interface,
            "sharing": sharing,
        }
        log_path = spec.logs / f"worker-{number}.log"
        process = WorkerProcess(self._backend_for(slot[0]), slot[0], orders, log_path, self._output)
        self._roster.workers[name] = Worker(number, name, slot, process, self._roster.now())
