"""Keeps a worker process in each slot: starts them, ends silent ones, and replaces the dead."""

from __future__ import annotations

import functools
import itertools
import logging
import math
import secrets
import signal
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdclip.distributed.timeouts import collective_timeout
from hvdclip.elastic import environment, rendezvous
from hvdclip.elastic.lifecycle import Faulty
from hvdclip.errors import Interrupted
from hvdclip.launcher.backends.base import Backend, Slot
from hvdclip.launcher.failures import Failures
from hvdclip.launcher.link import HostLink
from hvdclip.launcher.process import JobOutput, WorkerProcess
from hvdclip.launcher.roster import Roster, Worker

log = logging.getLogger(__name__)

# Loading torch's libraries from a slow file system keeps the heartbeat's thread from running.
_SILENCE_WHILE_STARTING = 180
_BLAME_FOR_A_KILL = 0.3
_SECONDS_TO_CLOSE = 5


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """What all workers of a job are started with."""

    arguments: Sequence[str]
    agent_arguments: Sequence[str]
    env: Mapping[str, str]
    rendezvous: tuple[str, int]
    interface: str | None
    heartbeat_timeout: float
    start_timeout: float
    logs: Path


class Pool:
    """Call its methods with the roster's lock held."""

    def __init__(self, spec: WorkerSpec, backend: Backend, roster: Roster) -> None:
        self._spec, self._backend, self._roster = spec, backend, roster
        self._links: dict[str, HostLink] = {}
        self._job = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._output = JobOutput()
        self._can_reach = functools.cache(self._can_reach_host)
        self._last_pause = -math.inf
        self._retired: set[Slot] = set()
        self.failures = Failures()

    def slots(self) -> list[Slot]:
        listed = self._backend.slots()
        return [x for x in listed if x not in self._retired and self._can_reach(x[0])]

    def fill(self, slots: list[Slot], most: int) -> None:
        """Also drains the workers in slots that have gone, and the newest beyond `most`."""
        workers, listed = self._roster.workers.values(), set(slots)
        staying = [x for x in workers if x.slot in listed and not x.leaving]
        staying = sorted(staying, key=lambda x: not x.member)[:most]
        for worker in set(workers).difference(staying):
            if worker.member:
                worker.leaving = True
            else:
                self.dismiss(worker)
        self._drop_links(slots)
        taken = {worker.slot for worker in workers}
        going = {host for host, link in self._links.items() if link.is_draining}
        free = (x for x in slots if x not in taken and x[0] not in going)
        free = (x for x in free if not self.failures.is_resting(x))
        on_host = Counter(host for host, _ in slots)
        for slot in itertools.islice(free, max(0, most - len(workers))):
            self._start(slot, sharing=min(most, on_host[slot[0]]))

    def kill_the_silent(self) -> None:
        now, roster, limit = self._roster.now(), self._roster, self._spec.heartbeat_timeout
        if roster.members and all(now - x.heard > limit / 2 for x in roster.members):
            self._last_pause = now  # Nobody waits for them, and the job's state would go with them.
        waits = [now - x.asking_since for x in roster.members if x.asking_since is not None]
        others_give_up = max(waits, default=0) > max(limit, collective_timeout())
        for worker in roster.workers.values():
            allowed = limit
            if not worker.link.is_ready:
                worker.heard = now
            if worker.member and now - self._last_pause < limit:
                allowed *= environment.PAUSED_HOST_FACTOR
            elif not worker.member and worker.asking_since is None:
                allowed = max(limit, _SILENCE_WHILE_STARTING)
            if now - worker.heard > allowed:
                worker.kill_reason = f"was silent for {now - worker.heard:.0f} s"
            elif worker.member and worker.asking_since is None and others_give_up:
                worker.kill_reason = f"kept the others waiting for {max(waits):.0f} s"
            if worker.kill_reason:
                worker.link.kill(worker.name)
        to_import = max(self._spec.start_timeout, _SILENCE_WHILE_STARTING)
        for link in self._links.values():
            if link.seconds_unanswered() > (limit if link.is_ready else to_import):
                link.abort()

    def dismiss(self, worker: Worker) -> list[str]:
        del self._roster.workers[worker.name]
        worker.link.kill(worker.name)
        return worker.process.tail()

    def close(self) -> None:
        """Ends every worker and agent."""
        for worker in list(self._roster.workers.values()):
            self.dismiss(worker)
        for link in self._links.values():
            link.close()
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for link in self._links.values():
            if not (link.is_ready and link.ended.wait(deadline - time.monotonic())):
                link.abort()

    def on_exit(self, worker: Worker, code: int) -> None:
        """Take note of a worker that has ended before the job has."""
        tail, roster = self.dismiss(worker), self._roster
        roster.peer_lost |= worker.member
        if code == Interrupted.exit_code and not worker.stop_message:
            log.info("%s has left.", str(worker).capitalize())
            return
        if code == Faulty.exit_code and worker.member and not worker.stop_message:
            log.warning("%s was outvoted in a check, so its slot stays empty.", worker)
            self._retired.add(worker.slot)
            return
        blame = 1.0
        if worker.stop_message:
            cause = f"cannot join: {worker.stop_message[1].removeprefix('hvdclip: ')}"
        elif worker.kill_reason:
            cause, blame = f"{worker.kill_reason}, and was killed", _BLAME_FOR_A_KILL
        elif worker.process.was_lost:
            cause = f"was lost: {tail[-1]}" if tail and not worker.member else "was lost"
            fails_here = not (worker.link.is_ready or self._backend.is_remote(worker.slot[0]))
            is_own_fault = fails_here or roster.generation == 0
            blame = 1 if is_own_fault else _BLAME_FOR_A_KILL if worker.member else 0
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

    def _drop_links(self, slots: list[Slot]) -> None:
        """An idle agent stays for as long as its host is listed, so that it is warm when needed."""
        needed = {x[0] for x in slots} | {x.slot[0] for x in self._roster.workers.values()}
        for host, link in list(self._links.items()):
            if link.ended.is_set() or host not in needed:
                self._links.pop(host).abort()

    def _can_reach_host(self, host: str) -> bool:
        if self._spec.rendezvous[0].startswith("127.") and self._backend.is_remote(host):
            log.warning(
                "%s is left out: this job began on loopback. Pass --network-interface.", host
            )
            return False
        return True

    def _link_to(self, host: str) -> HostLink:
        spec = self._spec
        if host not in self._links:
            env = {
                **spec.env,
                environment.JOB: self._job,
                environment.HEARTBEAT_TIMEOUT: spec.heartbeat_timeout,
                "HOROVOD_LOCAL_RANK": 0,
                "HOROVOD_ELASTIC": 1,
                "HOROVOD_GLOO_TIMEOUT_SECONDS": math.ceil(max(30, spec.heartbeat_timeout)),
                "PYTHONUNBUFFERED": 1,
                **rendezvous.settings_for(*spec.rendezvous),
            }
            connection = self._backend.connect(host)
            self._links[host] = HostLink(
                connection, spec.agent_arguments, _as_text(env), self._roster.now
            )
        return self._links[host]

    def _start(self, slot: Slot, sharing: int) -> None:
        spec, number, link = self._spec, next(self._numbers), self._link_to(slot[0])
        name = f"worker{number}-{secrets.token_hex(8)}"  # Who cannot guess it cannot speak for it.
        env = {
            environment.SLOT: slot[1],
            environment.FURTHEST_STEP: self._roster.progress,
            "HOROVOD_HOSTNAME": name,
            "HOROVOD_RANK": number,  # Until it has a real one; the first worker speaks for all.
        }
        process = WorkerProcess(spec.logs / f"worker-{number}.log", self._output)
        link.start(
            name,
            process,
            arguments=list(spec.arguments),
            env=_as_text(env),
            interface=spec.interface,
            share_of_cores=self._backend.share_of_cores(slot[0]) or 1 / sharing,
        )
        self._roster.workers[name] = Worker(number, name, slot, link, process, self._roster.now())


def _as_text(env: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in env.items()}
