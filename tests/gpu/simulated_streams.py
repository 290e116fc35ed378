"""The simulated device's streams, events and registered host memory.

Work finishes as late as CUDA allows, which is when the host next waits for the device. Memory that
changes before its copy is done is an error, and so is a tensor that crosses streams unguarded.
"""

import contextlib
import ctypes
import os
import time
import types

import torch

registered = {}
"""The length of each range of pinned host memory, by its address."""
_unfinished = []  # The address and the bytes of each copy from such memory.
_waits = [0]
_owner = []


class Event:
    def __init__(self, enable_timing=False):
        self._is_timed = enable_timing

    def record(self, stream=None):
        self._time, self._waits = time.perf_counter(), _waits[0]
        self.copies = list((stream or _current[-1]).unawaited)

    def query(self):
        return _waits[0] > self._waits

    def elapsed_time(self, end):
        if not (self._is_timed and end._is_timed and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end._time - self._time)


class Stream:
    def __init__(self, device=None):
        self.unawaited = []

    def record_event(self):
        (event := Event()).record(self)
        self.unawaited = []
        return event

    def wait_event(self, event):
        for guards in event.copies:
            guards.discard("wait_event")


_current = [Stream()]


@contextlib.contextmanager
def _on(stream):
    _current.append(stream)
    try:
        yield
    finally:
        _current.pop()


def note_wait():
    """The host has waited for the device."""
    _waits[0] += 1
    while _unfinished:
        address, content = _unfinished.pop()
        if not _is_registered(address) or ctypes.string_at(address, len(content)) != content:
            raise RuntimeError("pinned memory was reused before its copy to the device was done")


def note_copy(source, copy):
    """Of a non-blocking copy from the host."""
    if _is_registered(address := source.data_ptr()):
        _unfinished.append((address, ctypes.string_at(address, source.nbytes)))
    if len(_current) > 1:
        copy.missing_guards = {"wait_event", "record_stream"}
        _current[-1].unawaited.append(copy.missing_guards)


def check_use(tensors):
    if os.getpid() != _owner[0]:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    for tensor in tensors if len(_current) == 1 else ():
        if tensor.missing_guards:
            missing = " and ".join(sorted(tensor.missing_guards))
            raise RuntimeError(f"a tensor from another stream is used without {missing}")


def _is_registered(address):
    return any(0 <= address - start < size for start, size in list(registered.items()))


def _register(address, size, flags):
    assert not _is_registered(address) and not _is_registered(address + size - 1)
    registered[address] = size
    return 0


def _unregister(address):
    del registered[address]
    return 0


def start():
    _owner.append(os.getpid())
    runtime = types.SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_unregister)
    torch.cuda.Event, torch.cuda.Stream, torch.cuda.stream = Event, Stream, _on
    torch.cuda.current_stream = lambda *_: _current[-1]
    torch.cuda.synchronize = lambda *_: note_wait()
    torch.cuda.device = contextlib.nullcontext
    torch.cuda.cudart = lambda: runtime
    torch.Tensor.pin_memory = lambda self: self
    torch.Tensor.is_pinned = lambda self: _is_registered(self.data_ptr())
