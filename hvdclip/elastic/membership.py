"""Starts Horovod in this worker, at first and after each reset."""

from __future__ import annotations

import atexit
import logging
import os
import socket
import sys
from types import ModuleType, TracebackType
from typing import Any

import psutil

from hvdclip.clock import AwakeClock
from hvdclip.distributed.horovod import internals
from hvdclip.distributed.horovod.connections import connections
from hvdclip.distributed.horovod.loading import horovod_is_running, import_horovod
from hvdclip.distributed.timeouts import collective_timeout
from hvdclip.elastic import heartbeat, rendezvous, srun, stopping
from hvdclip.elastic.environment import Starter, starter
from hvdclip.elastic.lifecycle import Left, Phase, Request, lifecycle
from hvdclip.elastic.watchdog import exit_if_stuck
from hvdclip.errors import JobStop, UserError

log = logging.getLogger(__name__)

_MEETING_SECONDS = 5
_MOST_MEETINGS = 20
_CONNECTION_ATTEMPTS = 3
_MONTH = 30 * 24 * 3600


def init(comm: Any = None) -> None:
    """Use it in place of `hvd.init()`. Every worker must call it; a lone process needs no Horovod.

    Under MPI, Horovod starts from `comm`, an mpi4py communicator (by default the world), and an
    uncaught error aborts all ranks. In an elastic job, call it after slow set-up such as building
    the model: the other workers go on training, or at least wait safely, until then.
    """
    if comm is None and starter() is Starter.NONE:
        srun.connect_tasks()
    started_by = Starter.MPI if comm is not None else starter()
    if started_by.uses_horovods_driver:
        import_horovod()
        _listen_for_host_changes()
    if started_by.uses_horovod and not horovod_is_running():
        _start_horovod(started_by, comm)
    elif not lifecycle.is_member:
        heartbeat.enter_generation()  # The program may have called `hvd.init()` itself.
    if not lifecycle.is_member:
        lifecycle.enter(Phase.IDLE)


def begin_work() -> None:
    """At the start of a call, within `lifecycle.in_call`."""
    init()
    lifecycle.enter(Phase.WORKING)


def replace_broken_group() -> None:
    """A worker may have died while this one was idle, and a call's set-up needs a live Horovod."""
    if lifecycle.phase is Phase.IDLE and starter().is_elastic and _group_is_broken():
        lifecycle.enter(Phase.WORKING)
        regroup()


def regroup() -> None:
    """Leave the current group and join the next."""
    lifecycle.enter(Phase.REGROUPING)
    _stop_horovod()
    if lifecycle.is_asked_to(Request.LEAVE) and not lifecycle.can_save:
        raise Left("stopped by a signal.")
    _connect(import_horovod(), has_place=False)
    lifecycle.enter(Phase.WORKING)


def _start_horovod(started_by: Starter, comm: Any) -> None:
    hvd = import_horovod()
    if lifecycle.phase is Phase.STARTING:
        lifecycle.enter(Phase.JOINING)
    if started_by.uses_mpi:
        _start_mpi(hvd, comm)
    elif started_by.is_elastic:
        heartbeat.start()
        _connect(hvd, has_place=started_by.uses_horovods_driver)
    else:
        _start_fixed_gloo(hvd)


def _stop_horovod() -> None:
    """Without waiting for the other workers, whose collectives then fail."""
    connections.cut()
    with exit_if_stuck("Horovod's shutdown", lambda: True):
        import_horovod().shutdown()


def _peer_is_lost() -> bool:
    return lifecycle.is_asked_to(Request.ABANDON)


def _group_is_broken() -> bool:
    return not horovod_is_running() or _peer_is_lost() or connections.are_broken()


def _connect(hvd: ModuleType, *, has_place: bool) -> None:
    failures = missed = 0
    while True:
        stopping.follow_the_job()
        if not has_place:
            lifecycle.withdraw(Request.ADMIT)
            if not rendezvous.take_place():
                raise Left("this worker has been removed from the job.")
            heartbeat.enter_generation()
        has_place = False
        met = rendezvous.meet(_MEETING_SECONDS * (1 + missed), _peer_is_lost)
        if met and _start_gloo(hvd):
            return
        missed += not met and not _peer_is_lost()
        if missed >= _MOST_MEETINGS:
            raise ConnectionError(
                f"the workers failed to meet {missed} times in a row. Look for a host that keeps "
                "failing, or that cannot reach the job's first machine."
            )
        failures += met and not _peer_is_lost()
        # A joiner behind a firewall must not keep the others from their work for ever.
        if failures >= _CONNECTION_ATTEMPTS * (10 if lifecycle.is_member else 1):
            raise ConnectionError(
                f"Gloo cannot connect the workers over {os.environ['HOROVOD_GLOO_IFACE']}. "
                "They need all TCP ports between them; HOROVOD_LOG_LEVEL=error shows Gloo's reason."
            )


def _start_fixed_gloo(hvd: ModuleType) -> None:
    if not rendezvous.meet(collective_timeout(), stopping.job_has_stopped):
        stopping.follow_the_job()
        raise JobStop("some workers never started. Look for their errors above.")
    if not lifecycle.is_managed:  # A user's own program may wait in Horovod's collectives.
        hvd.init()
        return
    # Gloo's timeout also runs while the job is suspended, and such a job cannot regroup after it.
    # Our own waits have limits.
    os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(_MONTH))
    _init_watched(hvd)


def _start_gloo(hvd: ModuleType) -> bool:
    # From its second start on, an elastic Horovod would ask the driver for a place again. It
    # remembers from the first that NCCL has to be interruptible.
    is_first_start = lifecycle.phase is Phase.JOINING
    os.environ["HOROVOD_ELASTIC"] = "1" if is_first_start else "0"
    # Or NCCL would connect in its first collective, where a shutdown cannot interrupt it.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    try:
        _init_watched(hvd)
    except ValueError:
        log.warning("a worker was lost while the others connected; meeting again")
        if is_first_start:
            lifecycle.enter(Phase.REJOINING)
        _stop_horovod()
        return False
    finally:
        os.environ["HOROVOD_ELASTIC"] = "1"
    if _peer_is_lost():
        connections.cut()
    return True


def _init_watched(hvd: ModuleType) -> None:
    waited, limit = AwakeClock(), collective_timeout()
    try:
        with (
            exit_if_stuck("Horovod's start", lambda: _peer_is_lost() or waited() > limit),
            connections.noting(),
        ):
            hvd.init()
    finally:
        # Each start registers Horovod's own handler, which could wait for ever.
        for handler in (internals.exit_handler(hvd), _shut_down_at_exit):
            atexit.unregister(handler)
        atexit.register(_shut_down_at_exit, hvd)


def _shut_down_at_exit(hvd: ModuleType) -> None:
    waited, limit = AwakeClock(), collective_timeout()

    def is_hopeless() -> bool:
        return connections.are_broken() or waited() > limit

    with exit_if_stuck("Horovod's shutdown", is_hopeless):
        hvd.shutdown()


def _listen_for_host_changes() -> None:
    """Horovod's notification server, on the job's interface instead of on all of them."""
    from horovod.common.elastic import notification_manager

    addresses = psutil.net_if_addrs()[os.environ["HOROVOD_GLOO_IFACE"]]
    own = next(x.address for x in addresses if x.family == socket.AF_INET)
    notification_manager.register_listener(lifecycle)
    with internals.servers_listening_on(own):
        notification_manager.init()


def _start_mpi(hvd: ModuleType, comm: Any) -> None:
    if not hvd.mpi_built():
        raise UserError(
            "this Horovod was built without MPI. Run `hvdclip install-horovod --mpi`, "
            "or start the job with `horovodrun --gloo`."
        )
    from mpi4py import MPI

    comm = MPI.COMM_WORLD if comm is None else comm
    report = sys.excepthook

    def abort(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        # A rank that merely exits would wait in MPI_Finalize for ranks that wait for it.
        report(kind, error, trace)
        sys.stderr.flush()
        comm.Abort(1)

    sys.excepthook = abort
    hvd.init(comm=comm)
