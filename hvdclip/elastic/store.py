"""The job's rendezvous store: plain text over HTTP, emptied whenever ranks are assigned.

The launcher or horovodrun serves it, or under plain srun rank 0. While that process is suspended
its host still keeps up the connection, so a request waits for as long as that lasts.
"""

from __future__ import annotations

import http.client
import os
import socket
import time

from hvdclip.clock import AwakeClock
from hvdclip.elastic import environment
from hvdclip.errors import JobStop

_ATTEMPT_SECONDS = 5


class DriverLost(JobStop):
    """The store's process has ended, or its host has been out of reach for too long."""


def get(scope: str, key: str) -> str | None:
    return _request("GET", scope, key, None)


def put(scope: str, key: str, value: str) -> None:
    _request("PUT", scope, key, value.encode(errors="replace"))


def own_name() -> str:
    """How the driver knows this worker."""
    return f"{os.environ['HOROVOD_HOSTNAME']}:{os.environ['HOROVOD_LOCAL_RANK']}"


def _request(method: str, scope: str, key: str, body: bytes | None) -> str | None:
    waited = AwakeClock(longest_gap=2 * _ATTEMPT_SECONDS)
    heartbeat_timeout = float(os.environ.get(environment.HEARTBEAT_TIMEOUT, 30))
    while True:
        try:
            return _attempt(method, f"/{scope}/{key}", body)
        except (OSError, http.client.HTTPException) as error:
            has_ended = isinstance(error, ConnectionRefusedError)
            if has_ended or waited() > heartbeat_timeout * environment.PAUSED_HOST_FACTOR:
                driver = "the launcher" if environment.starter().is_launcher else "horovodrun"
                driver = "rank 0" if environment.SRUN_SHARING in os.environ else driver
                cause = "has ended" if has_ended else f"cannot be reached ({error})"
                raise DriverLost(f"{driver} {cause}. The same command continues.") from None
            time.sleep(0.2)


def _attempt(method: str, path: str, body: bytes | None) -> str | None:
    """Not through urllib, which would obey `http_proxy`."""
    address = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"]
    port = int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"])
    connection = http.client.HTTPConnection(address, port, timeout=_ATTEMPT_SECONDS)
    try:
        connection.connect()
        connection.sock.settimeout(None)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in [
            (socket.TCP_KEEPIDLE, 1),
            (socket.TCP_KEEPINTVL, 1),
            (socket.TCP_USER_TIMEOUT, 1000 * _ATTEMPT_SECONDS),
        ]:
            connection.sock.setsockopt(socket.IPPROTO_TCP, option, value)
        connection.request(method, path, body)
        response = connection.getresponse()
        return response.read().decode() if response.status == 200 else None
    finally:
        connection.close()
