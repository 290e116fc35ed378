"""Hosts for tests: network namespaces of this machine, on a bridge that has no way out."""

import contextlib
import itertools
import os
import shlex
import signal
import subprocess

import pytest

from tests.jobs import require

HUB, *HOSTS = (f"192.0.2.{n}" for n in (1, 11, 12, 13))  # Of a range for documentation.

_numbers = itertools.count()


def sh(command):
    return subprocess.run(shlex.split(command), check=True, capture_output=True, text=True).stdout


@contextlib.contextmanager
def namespaces():
    """Yields each address's namespace."""
    require("horovod", "ip")
    if os.geteuid() != 0:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("namespaces need root")
    spaces = {x: f"hvdclip{os.getpid()}-{next(_numbers)}" for x in [HUB, *HOSTS]}
    hub = spaces[HUB]
    with contextlib.ExitStack() as cleanup:
        for space in spaces.values():
            sh(f"ip netns add {space}")
            cleanup.callback(sh, f"ip netns delete {space}")
            cleanup.callback(kill_all_in, space)
            sh(f"ip -n {space} link set lo up")
        sh(f"ip -n {hub} link add eth0 type bridge")
        for n, host in enumerate(HOSTS):
            sh(f"ip -n {hub} link add port{n} type veth peer name eth0 netns {spaces[host]}")
            sh(f"ip -n {hub} link set port{n} master eth0 up")
        for address, space in spaces.items():
            sh(f"ip -n {space} address add {address}/24 dev eth0")
            sh(f"ip -n {space} link set eth0 up")
        yield spaces


def inside(space, hostname=None):
    """The words before a command that is to run there."""
    named = ["unshare", "--uts", "sh", "-c", f'hostname {hostname} && exec "$@"', "-"]
    # Not `ip netns exec`, which hides the cgroups that slurmd looks for.
    return ["nsenter", f"--net=/run/netns/{space}", *(named if hostname else [])]


def kill_all_in(space):
    """Only the test that made a namespace starts processes in it."""
    for _ in range(2):  # One may fork meanwhile.
        for pid in sh(f"ip netns pids {space}").split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
