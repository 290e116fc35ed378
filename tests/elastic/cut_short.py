"""One of two workers dies in the middle of a long message: `cut_short.py VICTIM`."""

import os
import signal
import sys
import time

import horovod.torch as hvd
import psutil
import torch

import hvdclip

SIZE = 400 << 20


def bytes_sent():
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


if __name__ == "__main__":
    hvdclip.init()
    message = torch.empty(SIZE, dtype=torch.uint8)
    hvd.barrier()
    before, handle = bytes_sent(), hvd.broadcast_async_(message, 0)
    while hvd.rank() == int(sys.argv[1]):
        if bytes_sent() - before > SIZE // 20:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.001)
    try:
        hvd.synchronize(handle)
    except Exception as error:
        print("the survivor heard:", type(error).__name__, flush=True)
    os._exit(0)
