"""Starts Horovod in this worker, at first and after each reset."""

from __future__ import annotations

import atexit
import logging
import os
import socket
import sys
from types import ModuleType, TracebackType
from typing import Any
from unittest import mock

import psutil

from hvdclip.clock import AwakeClock
from hvdclip.distributed.discovery import horovod_is_running
from hvdclip.distributed.timeouts import collective_timeout
from hvdclip.elastic import environment, heartbeat, rendezvous, stopping
from hvdclip.elastic.notices import Left, notices
from hvdclip.elastic.watchdog import exit_if_stuck
from hvdclip.errors import JobStop, UserError

log = logging.getLogger(__name__)

_MEETING_SECONDS = 5
_CONNECTION_ATTEMPTS = 3
_MONTH = 30 * 24 * 3600


def init(comm: Any = None) -> None:
    """Use it in place of `hvd.init()`. Every worker must call it; a lone process needs no Horovod.

    Under MPI, Horovod starts from `comm`, an mpi4py communicator (by default the world), and an
    uncaught error aborts all ranks. In an elastic job, call it after slow set-up such as building
    the model: the other workers go on training, or at least wait safely, until then.
    """
    starter = "mpi" if comm is not None else environment.starter()
    if starter == "elastic":
        import_horovod()
        _listen_for_host_changes()
    if starter == "none" or horovod_is_running():
        notices.can_save = True
        return
    hvd = import_horovod()
    if starter == "mpi":
        _start_mpi(hvd, comm)
    elif starter == "gloo":
        _start_fixed_gloo(hvd)
    else:
        heartbeat.start()
        _connect(hvd, has_place=starter == "elastic")
    notices.member = notices.can_save = True


def regroup() -> None:
    """Leave the current group and join the next."""
    hvd = import_horovod()
    notices.member = True
    # Only the launcher forms a group, whatever its size, for a worker that wants to save and go.
    notices.can_save = environment.starter() == "launcher"
    _stop_horovod()
    if notices.leaving and not notices.can_save:
        raise Left("stopped by a signal.")
    _connect(hvd, has_place=False)
    notices.can_save = True


def _stop_horovod() -> None:
    """Without waiting for the other workers, whose collectives then fail."""
    notices.connections.cut()
    with exit_if_stuck("Horovod's shutdown", lambda: True):
        import_horovod().shutdown()


def import_horovod() -> ModuleType:
    try:
        import horovod.torch as hvd
    except Exception as error:  # Horovod has its own error for a build against another torch.
        raise UserError(
            f"Horovod does not load ({error}). Run `hvdclip install-horovod`."
        ) from None
    if not hasattr(hvd, "init"):
        raise UserError("Horovod was built without torch. Run `hvdclip install-horovod`.")
    return hvd


def _connect(hvd: ModuleType, *, has_place: bool) -> None:
    failures = 0
    while True:
        stopping.follow_the_job()
        if not has_place:
            notices.hosts_changed = False
            if not rendezvous.take_place():
                raise Left("this worker has been removed from the job.")
            heartbeat.enter_generation()
        has_place = False
        met = rendezvous.meet(_MEETING_SECONDS, lambda: notices.peer_lost)
        if met and _start_gloo(hvd):
            return
        failures += met and not notices.peer_lost
        # A joiner behind a firewall must not keep the others from their work for ever.
        if failures >= _CONNECTION_ATTEMPTS * (10 if notices.member else 1):
            raise ConnectionError(
                f"Gloo cannot connect the workers over {os.environ['HOROVOD_GLOO_IFACE']}. "
                "They need all TCP ports between them; HOROVOD_LOG_LEVEL=error shows Gloo's reason."
            )


def _start_fixed_gloo(hvd: ModuleType) -> None:
    if not rendezvous.meet(collective_timeout(), stopping.job_has_stopped):
        stopping.follow_the_job()
        raise JobStop("some workers never started. Look for their errors above.")
    if not notices.catches_signals:  # A user's own program may wait in Horovod's collectives.
        hvd.init()
        return
    # Gloo's timeout also runs while the job is suspended, and such a job cannot regroup after it.
    # Our own waits have limits.
    os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(_MONTH))
    _init_watched(hvd)


_gloo_has_started = False


def _start_gloo(hvd: ModuleType) -> bool:
    global _gloo_has_started
    # From its second start on, an elastic Horovod would ask the driver for a place again. It
    # remembers from the first that NCCL has to be interruptible.
    restart, _gloo_has_started = _gloo_has_started or notices.member, True
    os.environ["HOROVOD_ELASTIC"] = "0" if restart else "1"
    # Or NCCL would connect in its first collective, where a shutdown cannot interrupt it.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    try:
        _init_watched(hvd)
    except ValueError:
        log.warning("a worker was lost while the others connected; meeting again")
        _stop_horovod()
        return False
    finally:
        os.environ["HOROVOD_ELASTIC"] = "1"
    if notices.peer_lost:
        notices.connections.cut()
    return True


def _init_watched(hvd: ModuleType) -> None:
    waited, limit = AwakeClock(), collective_timeout()
    try:
        with (
            exit_if_stuck("Horovod's start", lambda: notices.peer_lost or waited() > limit),
            notices.connections.noting(),
        ):
            hvd.init()
    finally:
        # Each start registers Horovod's own handler, which could wait for ever.
        for handler in (hvd.mpi_ops._basics.shutdown, _shut_down_at_exit):
            atexit.unregister(handler)
        atexit.register(_shut_down_at_exit, hvd)


def _shut_down_at_exit(hvd: ModuleType) -> None:
    waited, limit = AwakeClock(), collective_timeout()

    def is_hopeless() -> bool:
        return notices.connections.are_broken() or waited() > limit

    with exit_if_stuck("Horovod's shutdown", is_hopeless):
        hvd.shutdown()


def _listen_for_host_changes() -> None:
    """Horovod's notification server, on the job's interface instead of on all of them."""
    from horovod.common.elastic import notification_manager
    from horovod.runner.common.util import network

    addresses = psutil.net_if_addrs()[os.environ["HOROVOD_GLOO_IFACE"]]
    own = next(x.address for x in addresses if x.family == socket.AF_INET)
    notification_manager.register_listener(notices)
    with mock.patch.object(network, "find_port", lambda serve: (serve((own, 0)), None)):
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
