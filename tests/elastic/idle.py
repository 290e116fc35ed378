"""Counts how often a worker's threads wake while it has nothing to send."""

import time

import horovod.torch as hvd
import psutil
import torch


def wakings():
    threads = psutil.Process().threads()
    return sum(psutil.Process(x.id).num_ctx_switches().voluntary for x in threads)


if __name__ == "__main__":
    hvd.init()
    hvd.barrier()
    before, start = wakings(), time.monotonic()
    time.sleep(1)
    rate = (wakings() - before) / (time.monotonic() - start)
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == hvd.size()
    print(f"woke {rate:.0f} times a second", flush=True)
