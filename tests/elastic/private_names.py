"""Checks, on two workers, the uses of Horovod's private names that need a running Horovod."""

import atexit
import warnings

import horovod.torch as hvd
import torch

from hvdclip.distributed.horovod import internals


def check_the_start():
    registered, register, before = [], atexit.register, internals.current_start()
    atexit.register = registered.append
    hvd.init()
    atexit.register = register
    assert internals.exit_handler(hvd) in registered
    assert internals.current_start() is not before


def wrapped(**parameters):
    plain = torch.optim.SGD(parameters.values())
    return hvd.DistributedOptimizer(plain, parameters.items(), op=hvd.Sum)


def check_the_optimizer():
    used, unused = (torch.nn.Parameter(torch.ones(1)) for _ in range(2))
    optimizer = wrapped(used=used, unused=unused, frozen=torch.zeros(1))
    assert internals.hooked_parameters(optimizer) == {used, unused}
    assert not internals.sends_in_groups(optimizer)
    if hvd.rank() == 0:
        used.sum().backward()
    internals.send_unsent(optimizer, [used])
    assert len(internals.handles_in_flight(optimizer)) == 1
    with internals.sending_only(optimizer, {used}):
        optimizer.synchronize()
    assert used.grad == 1 and unused.grad is None

    internals.send_unsent(optimizer, [used])
    hvd.synchronize(*internals.handles_in_flight(optimizer))
    internals.forget_step(optimizer)
    optimizer.zero_grad()  # It refuses while a handle is left.
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.step()

    internals.release_hooks(optimizer)
    used.sum().backward()
    assert not internals.handles_in_flight(optimizer)


if __name__ == "__main__":
    check_the_start()
    check_the_optimizer()
    hvd.shutdown()
    print("all hold", flush=True)
