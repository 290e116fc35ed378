"""Many small groups sum in a loop until rank 0 dies. Prints how each rank ended, and how often."""

import collections
import json
import os
import signal
import time

import horovod.torch as hvd
import torch
from horovod.common.exceptions import HorovodInternalError
from horovod.runner.common.util.hosts import get_host_assignments, parse_hosts
from horovod.runner.gloo_run import create_slot_env_vars
from horovod.runner.http import http_server

GROUPS, WRONG_SUM = 20, 7
SLOTS = get_host_assignments(parse_hosts("localhost:3"), 3)


def work(slot, port, number):
    os.environ.update(
        create_slot_env_vars(slot),
        HOROVOD_GLOO_RENDEZVOUS_ADDR="127.0.0.1",
        HOROVOD_GLOO_RENDEZVOUS_PORT=str(port),
        HOROVOD_CONTROLLER="gloo",
        HOROVOD_CPU_OPERATIONS="gloo",
        HOROVOD_GLOO_IFACE="lo",
        HOROVOD_CYCLE_TIME="0.01",
        HOROVOD_LOG_LEVEL="fatal",
    )
    hvd.init()
    # A negotiation's message has 8 bytes, which would overrun one type and pass for the other.
    ones = torch.ones(3, dtype=torch.int32 if number % 4 else torch.int64)
    hvd.allreduce(ones, op=hvd.Sum, name="sum")
    signal.setitimer(signal.ITIMER_REAL, 60 if slot.rank else 0.02 + number / 1000)
    try:
        while hvd.allreduce(ones, op=hvd.Sum, name="sum").tolist() == [3, 3, 3]:
            pass
    except HorovodInternalError:
        time.sleep(0.05)  # Its connections stay open, as while a worker handles the error.
        return 0
    return WRONG_SUM


def on_loopback(serve):
    return (server := serve(("127.0.0.1", 0))), server.server_address[1]


http_server.find_port = on_loopback
ends = [collections.Counter() for _ in SLOTS]
for number in range(GROUPS):
    port = (server := http_server.RendezvousServer()).start()
    server.init(SLOTS)
    pids = [os.fork() or os._exit(work(slot, port, number)) for slot in SLOTS]
    for codes, pid in zip(ends, pids, strict=True):
        codes[os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])] += 1
print(json.dumps(ends))
