"""Supervises one elastic job: decides when workers form a group, and when the job is over."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import math
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hvdclip.config.launcher import LaunchConfig
from hvdclip.distributed.network import raise_open_file_limit
from hvdclip.errors import Interrupted, JobStop, UserError
from hvdclip.launcher.backends.base import Slot
from hvdclip.launcher.backends.registry import build_backend
from hvdclip.launcher.command import agent_arguments
from hvdclip.launcher.pool import Pool, WorkerSpec
from hvdclip.launcher.roster import Roster, Worker
from hvdclip.runs.requests import STOPPED_ON_REQUEST, Request, RequestWatcher

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.02
_SECONDS_TO_GATHER_JOINERS = 2
_SECONDS_TO_EXIT = {"finished": 60, "stopped": 5}


class Launcher:
    def __init__(
        self,
        config: LaunchConfig,
        arguments: Sequence[str],
        logs: Path,
        env: Mapping[str, str] | None = None,
        run: Path | None = None,
    ) -> None:
        """Each worker runs Python with `arguments` and `env`, and logs to a new folder in `logs`.

        The job has finished when one of them calls `stopping.announce_finish`. It takes requests
        from the folder `run`, or from the one that its workers come to train in.
        """
        if importlib.util.find_spec("horovod") is None:
            raise UserError("Horovod is not installed. Run `hvdclip install-horovod`.")
        self._config, self._arguments, self._env = config, arguments, env or {}
        self._logs = logs / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        self.min_np = config.min_np
        self.roster = Roster(beat_seconds=config.heartbeat_timeout / 5)
        self.roster.run, self.max_np = run, config.max_np or config.num_proc
        self._signals = 0
        self._stop: JobStop | None = None
        self._ends_at: float | None = None
        self._short_since: float | None = None
        self._idle_since: float | None = None

    def run(self, each_tick: Callable[[], None] = lambda: None) -> None:
        """Returns when the job has finished, or raises why not. No process outlives the call."""
        with contextlib.ExitStack() as cleanup:
            self._set_up(cleanup)
            while True:
                with self.roster.changed:
                    if self._tick():
                        break
                    each_tick()
                    self.roster.publish()
                time.sleep(_TICK_SECONDS)
        if self._stop is not None:
            raise self._stop

    def _set_up(self, cleanup: contextlib.ExitStack) -> None:
        from hvdclip.launcher.driver import Driver

        config = self._config
        raise_open_file_limit()
        self._backend = backend = build_backend(config)
        cleanup.callback(backend.close)
        listed = len(backend.slots())
        if backend.is_fixed and listed < (config.num_proc or config.min_np):
            raise UserError(f"-H lists only {listed} slot(s). Add hosts, or lower the counts.")
        address = backend.listening_address(config.network_interface)
        try:
            self._logs.mkdir(parents=True)
        except OSError as error:
            raise UserError(f"cannot create {self._logs}: {error.strerror}.") from None
        self._driver = Driver(self.roster, address)
        cleanup.callback(self._driver.close)
        spec = WorkerSpec(
            arguments=self._arguments,
            agent_arguments=agent_arguments(self._arguments, config.warm_start),
            env=self._env,
            rendezvous=(address, self._driver.port),
            interface=config.network_interface,
            heartbeat_timeout=config.heartbeat_timeout,
            start_timeout=config.start_timeout,
            logs=self._logs,
        )
        self._pool = Pool(spec, backend, self.roster)
        cleanup.enter_context(self._catching_signals())
        cleanup.callback(self._dismiss_all)
        cleanup.callback(RequestWatcher(lambda: self.roster.run, self._answer).close)

    def _tick(self) -> bool:
        """True when the job is over."""
        roster, pool = self.roster, self._pool
        pool.failures.note_progress(roster.progress)
        if not roster.closed:  # After that a worker's heartbeat ends before its process does.
            pool.kill_the_silent()
        for worker in list(roster.workers.values()):
            self._look_after(worker)
        if roster.peer_lost:
            self._driver.call_off_meeting()
        if self._signals and not roster.stopping:
            log.info("Saving and stopping. A second Ctrl-C stops at once.")
            self._begin_stopping(Interrupted("stopped by a signal. The same command continues."))
        if roster.stopping or roster.closed:
            for worker in [x for x in roster.workers.values() if not x.member]:
                pool.dismiss(worker)
            late = self._ends_at is not None and self.roster.now() > self._ends_at
            if late and roster.workers and self._stop is None:
                log.warning("killing the workers that have not exited since the job finished.")
            if late or not roster.workers or self._signals > 1:
                return True
        if not roster.closed:
            slots = pool.slots()
            if not roster.stopping:
                self._keep_up(slots)
            self._form_group_if_ready(slots)
        return False

    def _look_after(self, worker: Worker) -> None:
        roster, code = self.roster, worker.process.exit_code
        # What stops a joiner while others work may be wrong with its host alone.
        if worker.stop_message and not roster.closed and (worker.member or not roster.members):
            stop = JobStop(worker.stop_message[1].removeprefix("hvdclip: "))
            stop.exit_code = worker.stop_message[0]
            is_our_doing = roster.stopping and stop.exit_code == Interrupted.exit_code
            self._close("stopped", self._stop if is_our_doing else stop)
        if worker.has_finished and not roster.closed:
            self._close("finished", None)
        if code is not None and roster.closed:
            self._pool.dismiss(worker)
        elif code is not None:
            self._pool.on_exit(worker, code)

    def _keep_up(self, slots: list[Slot]) -> None:
        config, failures, now = self._config, self._pool.failures, self.roster.now()
        if failures.is_hopeless(slots, self.min_np):
            reason = f"workers keep failing at the same point. The first: {failures.first_error}"
            self._begin_stopping(JobStop(reason))
            return
        self._pool.fill(slots, self.max_np or len(slots))
        workers = self.roster.workers.values()
        self._backend.want(self.max_np, {x.slot for x in workers})
        heard = [x for x in workers if x.link.is_ready or not self._backend.is_remote(x.slot[0])]
        if len(heard) >= self.min_np:
            self._short_since = None
        elif self._short_since is None:
            self._short_since = now
            if self.roster.generation or len(slots) < self.min_np:
                log.info("Waiting for workers: %d of at least %d.", len(heard), self.min_np)
        elif now - self._short_since > config.elastic_timeout:
            reason = f"fewer than {self.min_np} worker(s) for {config.elastic_timeout:g} s."
            self._begin_stopping(JobStop(f"{reason} Check the hosts, and give the command again."))

    def _form_group_if_ready(self, slots: list[Slot]) -> None:
        roster = self.roster
        members, asking = roster.members, roster.asking
        must_save = roster.stopping or any(worker.leaving for worker in members)
        if any(worker.asking_since is None for worker in members):
            too_few = len(members) < self.min_np and not must_save
            roster.hosts_changed = too_few or self._joiners_are_ready()
            return
        if not asking or (len(asking) < self.min_np and not must_save):
            return
        if not members and self._more_are_coming(slots):
            return
        self._driver.assign(worker.name for worker in asking)
        for worker in asking:
            if not worker.member:
                worker.progress_at_joining = roster.progress
            worker.member, worker.asking_since = True, None
        roster.generation += 1
        roster.hosts_changed = roster.peer_lost = False
        self._idle_since = None

    def _joiners_are_ready(self) -> bool:
        """A host's workers come within moments of each other, and one regroup admits them all."""
        roster = self.roster
        since = [x.asking_since for x in roster.workers.values() if not x.member]
        waits = [roster.now() - x for x in since if x is not None]
        is_complete = len(waits) == len(since) or roster.hosts_changed
        return bool(waits) and (is_complete or max(waits) > _SECONDS_TO_GATHER_JOINERS)

    def _more_are_coming(self, slots: list[Slot]) -> bool:
        """With nobody at work, wait for all: the default global batch follows the first group."""
        self._idle_since = self._idle_since or self.roster.now()
        if self.roster.now() - self._idle_since > self._config.start_timeout:
            return False
        ready, wanted = len(self.roster.asking), min(self._config.num_proc or 0, self.max_np or 0)
        unlisted = self.roster.generation == 0 and len(slots) < wanted
        return ready < (wanted or math.inf) and (ready < len(self.roster.workers) or unlisted)

    def _answer(self, request: Request) -> str | None:
        """In the watcher's thread."""
        config = self._config
        with self.roster.changed:
            if request.workers is None:
                if not self.roster.stopping:
                    log.info("Saving and stopping, on request.")
                    self._begin_stopping(Interrupted(STOPPED_ON_REQUEST))
                return None
            if not config.min_np <= request.workers <= (config.max_np or math.inf):
                few = request.workers < config.min_np
                limit = f"--min-np {config.min_np}" if few else f"--max-np {config.max_np}"
                raise UserError(
                    f"the job was started with {limit}. Stay within that, or restart it."
                )
            log.info("Going to %d worker(s), on request.", request.workers)
            self.max_np = request.workers
            self._backend.want(self.max_np, {x.slot for x in self.roster.workers.values()})
            if (slots := len(self._pool.slots())) < self.max_np:
                return (
                    f"The job has {slots} slot(s) now, and grows to {self.max_np} as it gets more."
                )
            return f"The job is going to {self.max_np} worker(s)."

    def _begin_stopping(self, stop: JobStop) -> None:
        """Members save at their next step boundary, and exit."""
        self.roster.stopping = True
        self._stop = stop if not self.roster.closed else self._stop

    def _close(self, ending: str, stop: JobStop | None) -> None:
        """Form no more groups, and give the members a while to exit by themselves."""
        self.roster.closed, self._stop = True, stop
        self._ends_at = self.roster.now() + _SECONDS_TO_EXIT[ending]

    def _dismiss_all(self) -> None:
        with self.roster.changed:
            self.roster.closed = True
            self._pool.close()
            self.roster.publish()

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def count(number: int, frame: Any) -> None:
            # Schedulers and `timeout` send SIGTERM more than once. Only a person can be impatient.
            self._signals = self._signals + 1 if number == signal.SIGINT else max(1, self._signals)

        numbers = [signal.SIGTERM, signal.SIGINT]
        numbers += [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []
        before = {number: signal.signal(number, count) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
