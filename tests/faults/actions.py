"""Faults other than a signal. Each is given the arguments of the call at which it fires."""

import contextlib
import errno
import os
import signal
import sys
import threading
import time
from pathlib import Path


def die_soon(_):
    threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGKILL]).start()


def lose_the_sum(_, mark=None):
    """As after an NCCL abort: from now until the next reset, each gradient's allreduce succeeds
    and gives back this worker's own gradient. Creates the file `mark` once that has happened."""
    from horovod.common.exceptions import HorovodInternalError
    from horovod.torch import mpi_ops, optimizer

    mark = mark or Path(os.environ["TEST_FAULTS"], "unreduced")
    send, receive, group = optimizer.allreduce_async_, optimizer.synchronize, mpi_ops._handle_map
    own = {}

    def send_and_remember(gradient, **options):
        copy = gradient.clone()
        own[handle := send(gradient, **options)] = copy
        return handle

    def receive_own(handle):
        if mpi_ops._handle_map is not group:
            return receive(handle)
        with contextlib.suppress(HorovodInternalError):
            receive(handle)
        mark.touch()
        return own[handle]

    optimizer.allreduce_async_, optimizer.synchronize = send_and_remember, receive_own


def alter_weights(arguments):
    """At a sync."""
    next(x for x in arguments[0].model.parameters() if x.ndim == 2).data[0, 0] += 1e-3


def alter_optimizer(arguments):
    """At a sync."""
    next(iter(arguments[0].optimizer.state.values()))["exp_avg"].mul_(1.01)


def miscompute(arguments):
    """At a step. From now on this worker's gradient of one tensor is off by a thousandth."""
    arguments[0].objective.network.text_projection.register_hook(lambda x: x * 1.001)


def compute_nan(arguments):
    """At a step."""
    arguments[0].objective.network.text_projection.register_hook(lambda x: x * float("nan"))


def skip_fused_sums(arguments):
    """As Horovod's kernels do on a GPU that they were not compiled for."""
    type(arguments[0]).reduce_together = lambda _, tensors, name: tensors


def block_horovod(_):
    """Holds Horovod's own thread for ever, as `ncclCommInitRank` does for a dead peer, when it
    comes to size the next allgather's output. Creates the file `blocked` at that moment."""
    import torch
    from horovod.torch import mpi_ops

    class Blocking(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            Path(os.environ["TEST_FAULTS"], "blocked").touch()
            threading.Event().wait()

    gather = mpi_ops._allgather_async
    mpi_ops._allgather_async = lambda rows, output, *rest: gather(
        rows, torch.Tensor._make_subclass(Blocking, output), *rest
    )


def lose_the_storage(_):
    """As a stale mount on this worker's host alone."""
    _mark("lost", os.getpid()).touch()


def run_out_of_memory(_):
    """In the allocator itself."""
    import torch

    torch.empty(1 << 60, dtype=torch.uint8)


def run_out_of_descriptors(_):
    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))


def encode_slowly(arguments):
    """At `TrainStep.step`. From now on the file `rows` gets each step's share of this worker."""
    from hvdclip.training.gradient_cache import GradientCache

    train_step = type(arguments[0])
    step, encode = train_step.step, GradientCache._encode

    def note_and_step(self, group, batches, *rest, **options):
        with Path(os.environ["TEST_FAULTS"], "rows").open("a") as file:
            print(options["key"][1] + 1, len(batches.rows), file=file)
        return step(self, group, batches, *rest, **options)

    def sleep_and_encode(self, micro_batch):
        time.sleep(0.015 * len(micro_batch.ids))
        return encode(self, micro_batch)

    train_step.step, GradientCache._encode = note_and_step, sleep_and_encode


def load_slowly(_):
    _mark("slow", os.getpid()).touch()


def affect_the_loader(arguments):
    """Before each load, in a process that was forked before the fault of its worker."""
    from hvdclip.data.io import storage

    def fail(path, *_, **__):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), path)

    if _mark("lost", os.getppid()).exists():
        storage.open = fail
    if _mark("slow", os.getppid()).exists():
        time.sleep(0.02 * len(arguments[1]))


def _mark(name, worker):
    return Path(os.environ["TEST_FAULTS"], f"{name}.{worker}")


def exit_with_0(_):
    os._exit(0)


def call_exit(_):
    sys.exit()
