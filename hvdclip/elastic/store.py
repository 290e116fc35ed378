"""The job's rendezvous store: plain text over HTTP, emptied whenever ranks are assigned."""

from __future__ import annotations

import http.client
import os


def get(scope: str, key: str, timeout: float | None = 30) -> str | None:
    return _request("GET", scope, key, None, timeout)


def put(scope: str, key: str, value: str) -> None:
    _request("PUT", scope, key, value.encode(errors="replace"), 30)


def own_name() -> str:
    """How the driver knows this worker."""
    return f"{os.environ['HOROVOD_HOSTNAME']}:{os.environ['HOROVOD_LOCAL_RANK']}"


def _request(
    method: str, scope: str, key: str, body: bytes | None, timeout: float | None
) -> str | None:
    """Raises OSError if the store is gone. Not through urllib, which would obey `http_proxy`."""
    address = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"]
    port = int(os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"])
    connection = http.client.HTTPConnection(address, port, timeout=timeout)
    try:
        connection.request(method, f"/{scope}/{key}", body)
        response = connection.getresponse()
        return response.read().decode() if response.status == 200 else None
    except http.client.HTTPException as error:
        raise ConnectionError(str(error)) from error
    finally:
        connection.close()
