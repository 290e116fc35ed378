"""An HTTP server and an S3 server on loopback, which fail on request."""

import contextlib
import itertools
import logging
import os
import threading
import time
from collections import Counter

import pytest

from hvdclip.data.io import remote
from tests.jobs import require

TIMEOUT = 1.0
FAULTS = ("error", "cut", "stall", "busy")


class Server:
    """Wraps a WSGI application. Each entry of `faults` spoils one request, or spares it if None."""

    def __init__(self, application):
        self.application, self.url = application, ""
        self.faults, self.fired, self.reads = iter(()), Counter(), []

    def fail_every(self, period):
        """Each kind of fault once, then only those that cost no time."""
        kinds = itertools.chain(FAULTS, itertools.cycle(["error", "cut", "busy"]))
        self.faults = iter(
            [x for kind in itertools.islice(kinds, 999) for x in [kind] + [None] * (period - 1)]
        )

    def __call__(self, environ, start_response):
        fault = next(self.faults, None)
        if fault == "cut" and "HTTP_RANGE" not in environ:
            fault = "error"
        self.fired[fault] += 1
        if fault == "stall":
            time.sleep(TIMEOUT * 1.5)
        if fault in ("error", "busy"):
            status = "500 Internal Server Error" if fault == "error" else "503 Slow Down"
            start_response(status, [("Content-Length", "0")])
            return []
        with contextlib.ExitStack() as stack:
            chunks = self.application(environ, start_response)
            stack.callback(getattr(chunks, "close", bool))
            body = b"".join(chunks)
        if "HTTP_RANGE" in environ:
            self.reads.append(len(body))
        return [body[: len(body) // 2] if fault == "cut" else body]


@contextlib.contextmanager
def _serving(application):
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server(application)
    listener = make_server("127.0.0.1", 0, server, threaded=True)
    server.url = f"http://127.0.0.1:{listener.port}"
    threading.Thread(target=listener.serve_forever, args=[0.02], daemon=True).start()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("no_proxy", "127.0.0.1")
            yield server
    finally:
        listener.shutdown()
        listener.server_close()


def serve_http(folder, ranges=True):
    """Files only: it lists no folder."""
    require("werkzeug")
    from werkzeug.exceptions import NotFound
    from werkzeug.utils import send_from_directory

    def application(environ, start_response):
        try:
            response = send_from_directory(
                folder, environ["PATH_INFO"][1:], environ, conditional=ranges
            )
        except NotFound as missing:
            response = missing
        return response(environ, start_response)

    return _serving(application)


@contextlib.contextmanager
def serve_s3(folder):
    """The folder as the bucket `data`, with the environment pointing to it."""
    require("s3fs", "moto", "flask")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        settings = {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        import s3fs
        from moto.moto_server.werkzeug_app import create_backend_app

        with _serving(create_backend_app("s3")) as server:
            patch.setenv("AWS_ENDPOINT_URL", server.url)
            s3fs.S3FileSystem.clear_instance_cache()
            remote._filesystems.clear()
            store = s3fs.S3FileSystem(endpoint_url=server.url)
            if store.exists("data"):  # moto keeps its buckets for the life of the process.
                store.rm("data", recursive=True)
            store.mkdir("data")
            for path in filter(os.path.isfile, folder.rglob("*")):
                store.pipe(f"data/{path.relative_to(folder)}", path.read_bytes())
            server.url = "s3://data"
            yield server
