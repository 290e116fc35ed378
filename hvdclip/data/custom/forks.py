"""Forked processes that call functions of one object.

The global generators are keyed for each item, so threads would disturb each other and the model's
dropout. A fork, as in torch's DataLoader, needs no pickled dataset and shares its memory.
"""

from __future__ import annotations

import io
import itertools
import logging
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from hvdclip.data.io.processes import ended_early, result_or_error
from hvdclip.errors import UserError

log = logging.getLogger(__name__)

_START_SECONDS = 10
# A scheduler signals every process of a job. The worker decides when to stop, and needs its
# loaders until then.
_IGNORED = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class ForkPool:
    """The processes take requests in turn. With none, each is served at once, in this thread."""

    def __init__(self, subject: Any, processes: int) -> None:
        self._subject = subject
        self._forks = [_Fork(subject) for _ in range(processes)]
        if not all(fork.has_started() for fork in self._forks):
            log.warning(
                "a loader process hung as it was forked, so this process loads the data itself. "
                "The result is the same. Train before using libraries that start threads."
            )
            self.close()
            self._forks = []
        self._turns = itertools.cycle(self._forks)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Of `function(subject, *arguments)`. It can be cancelled until it is done."""
        future: Future[Any] = Future()
        if self._forks:
            fork = next(self._turns)
            fork.thread.submit(_settle, future, fork.call, function, arguments)
        else:
            _settle(future, function, self._subject, *arguments)
        return future

    def close(self) -> None:
        for fork in self._forks:
            fork.close()


def _settle(future: Future[Any], function: Callable[..., Any], *arguments: Any) -> None:
    if not future.cancelled():
        with suppress(InvalidStateError):  # It has been cancelled since.
            try:
                result = function(*arguments)
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(result)


class _Fork:
    def __init__(self, subject: Any) -> None:
        context = multiprocessing.get_context("fork")
        self._connection, theirs = context.Pipe()
        with theirs:
            self._process = context.Process(target=_serve, args=(subject, theirs), daemon=True)
            self._process.start()
        self.thread = ThreadPoolExecutor(1, "hvdclip-loader")

    def has_started(self) -> bool:
        """A fork destroys other threads' local objects, and some wait for threads that it lacks,
        such as PyAV's scaler."""
        if has_answered := self._connection.poll(_START_SECONDS):
            with suppress(EOFError):  # The first call reports a process that has died.
                self._connection.recv_bytes()
        return has_answered

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        try:
            self._connection.send((function, arguments))
            result, error = self._connection.recv()
        except (EOFError, OSError):
            self._process.join(1)
            raise ended_early(self._process.exitcode) from None
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self._process.kill()
        self.thread.shutdown(cancel_futures=True)
        self._process.join()
        self._connection.close()


def _serve(subject: Any, connection: Connection) -> None:
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        connection.send_bytes(b"started")
        while True:
            function, arguments = connection.recv()
            connection.send_bytes(_pickled(result_or_error(function, (subject, *arguments))))
    os._exit(0)


def _pickled(answer: Any) -> bytes:
    try:
        _TensorPickler(pickled := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(answer)
    except Exception as error:
        advice = "Collate it into tensors, lists and dicts, or pass --workers 0."
        return pickle.dumps((None, UserError(f"a batch cannot be pickled: {error}. {advice}")))
    return pickled.getvalue()


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)


class _TensorPickler(pickle.Pickler):
    """torch would send all the storage that a tensor views, which may be the whole dataset."""

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is not torch.Tensor or thing.layout != torch.strided or not thing.numel():
            return NotImplemented
        flat = thing.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1)
        return _tensor, (flat.view(torch.uint8).numpy(), thing.dtype, thing.shape)


def _tensor(raw: np.ndarray, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.from_numpy(raw).view(dtype).view(shape)
