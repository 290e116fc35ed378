"""A worker dies in the middle of a long message: `cut_short.py broadcast|allreduce VICTIM`."""

import os
import signal
import sys
import time

import horovod.torch as hvd
import psutil
import torch

import hvdclip
from hvdclip.distributed.horovod.connections import connections

SIZE = 400 << 20


def bytes_sent():
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


if __name__ == "__main__":
    hvdclip.init()
    message = torch.zeros(SIZE // 4)
    hvd.barrier()
    before = bytes_sent()
    if sys.argv[1] == "broadcast":
        handle = hvd.broadcast_async_(message, 0)
    else:
        handle = hvd.allreduce_async_(message, op=hvd.Sum)
    while hvd.rank() == int(sys.argv[2]):
        if bytes_sent() - before > SIZE // 20:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.001)
    try:
        hvd.synchronize(handle)
    except Exception as error:
        connections.cut()
        hvd.shutdown()
        print("a survivor heard:", type(error).__name__, flush=True)
    time.sleep(3)  # horovodrun ends all workers with the first that exits.
    os._exit(0)
