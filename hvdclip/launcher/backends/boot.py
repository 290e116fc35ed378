"""The first thing that runs for a worker, on its host. It is run as a file, and becomes the worker.

Its orders come as JSON on standard input, so that no shell reads a user's words and no secret from
the environment shows in a process list.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import resource
import signal
import socket
import sys

import psutil

_PR_SET_PDEATHSIG = 1


def _interface_towards(address: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 22))  # It only asks for the route.
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, addresses in interfaces if own in (x.address for x in addresses))


def main() -> None:
    orders = json.loads(sys.stdin.readline())
    # The launcher kills a remote worker by ending its ssh session. When the launcher itself ends,
    # a worker must be awake to see that, and save.
    on_orphaning = signal.SIGKILL if orders["is_remote"] else signal.SIGCONT
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, on_orphaning)
    os.chdir(orders["folder"])
    env = dict(os.environ) | orders["env"]
    interface = orders["interface"] or _interface_towards(env["HOROVOD_GLOO_RENDEZVOUS_ADDR"])
    env["HOROVOD_GLOO_IFACE"] = interface
    env.setdefault("NCCL_SOCKET_IFNAME", interface)
    env.setdefault(
        "OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // orders["sharing"]))
    )
    with contextlib.suppress(ValueError, OSError):  # Gloo opens four sockets for each peer.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    os.execve(sys.executable, [sys.executable, *orders["arguments"]], env)


if __name__ == "__main__":
    main()
