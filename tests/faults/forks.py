"""Spares the tests' workers their imports, which take far longer than the work they do.

A server imports the model libraries once. A worker that its starter has started hands over its
arguments, environment and output, and a fork of the server runs the command: a real process, with
its own Horovod. The first process stays as a stand-in that passes signals on, and each dies with
the other. Tests of how processes start and end use `Job(fresh=True)` instead.
"""

import contextlib
import json
import os
import runpy
import selectors
import signal
import socket
import sys

from tests.faults.arming import arm_all

VARIABLE = "TEST_FORKS"
_PASSED_ON = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP]
_MOST_BYTES = 1 << 20


def stand_in(address):
    """Have the server run this process's command, and end as that does."""
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    line.connect(address)
    order = {"argv": sys.orig_argv, "env": dict(os.environ), "cwd": os.getcwd()}
    socket.send_fds(line, [json.dumps(order).encode()], [0, 1, 2])
    pid = int(line.recv(32))

    def pass_on(number, _):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    code = int(line.recv(32) or 1)
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def serve(listener):
    """Returns in each fork, with its order. The server itself ends with its standard input."""
    watched = selectors.PollSelector()
    watched.register(listener, selectors.EVENT_READ)
    watched.register(sys.stdin, selectors.EVENT_READ)
    lines = {}
    while True:
        for key, _ in watched.select(0.01):
            if key.fileobj is sys.stdin:
                for pid in lines:
                    os.killpg(pid, signal.SIGKILL)
                os._exit(0)
            if key.fileobj is not listener:  # A stand-in has died.
                watched.unregister(key.fileobj)
                os.killpg(key.data, signal.SIGKILL)
                continue
            line = listener.accept()[0]
            order, streams, *_ = socket.recv_fds(line, _MOST_BYTES, 3)
            if not order:
                continue
            if (pid := os.fork()) == 0:
                os.setpgid(0, 0)
                for number, stream in enumerate(streams):
                    os.dup2(stream, number)
                    os.close(stream)
                for other in [listener, line, *lines.values()]:
                    other.close()
                return json.loads(order)
            os.setpgid(pid, pid)
            for stream in streams:
                os.close(stream)
            lines[pid] = line
            watched.register(line, selectors.EVENT_READ, pid)
            with contextlib.suppress(OSError):
                line.send(b"%d" % pid)
        while lines and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with lines.pop(ended[0]) as line, contextlib.suppress(OSError, KeyError):
                watched.unregister(line)
                line.send(b"%d" % os.waitstatus_to_exitcode(ended[1]))


def main(listener):
    import gc

    gc.disable()
    import horovod.torch  # noqa: F401
    import numpy
    import open_clip  # noqa: F401
    import sklearn.metrics  # noqa: F401
    import torch
    import transformers.modeling_utils
    import transformers.processing_utils  # noqa: F401

    gc.freeze()
    gc.enable()
    order = serve(listener)
    numpy.random.seed()
    torch.seed()
    os.chdir(order["cwd"])
    os.environ.clear()
    os.environ.update(order["env"])
    sys.path[:0] = [order["cwd"], *order["env"]["PYTHONPATH"].split(os.pathsep)]
    sys.orig_argv, sys.argv = order["argv"], order["argv"][2:]
    arm_all()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
