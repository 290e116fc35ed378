"""`--batch-size auto`: finds the largest micro-batch that fits, by trial passes."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from hvdclip.data.mixture import batch_sources
from hvdclip.models.compute import Compute
from hvdclip.models.memory import OutOfMemoryGuard, peak_meter, release_memory, spare_bytes
from hvdclip.training.objectives.base import Batch, Objective
from hvdclip.training.objectives.trace import Trace
from hvdclip.training.optimizer import trained_parameters
from hvdclip.training.prefetcher import PrefetchBudget
from hvdclip.training.train_data import Collator, TrainData

log = logging.getLogger(__name__)

_GROWTH = 4
_PRECISION = 16  # The search ends when a further trial could gain less than one part in so many.
_STATE_COPIES = 3  # Of each trained weight: its gradient, and AdamW's two moments.


def find_batch_size(
    objective: Objective,
    trace: Trace,
    compute: Compute,
    data: TrainData,
    budget: PrefetchBudget,
    global_batch_size: int,
) -> int:
    """It changes no weight and calls no collective. It leaves room for a step on the whole global
    batch, since any worker may be the last one left."""
    network = objective.network
    spare = spare_bytes(compute.device) - reserved_bytes(network, trace, global_batch_size)

    def share_of_memory(samples: range, size: int) -> float | None:
        ids = np.linspace(samples[0], samples[-1], size, dtype=np.int64)
        peak, inputs = peak_meter(compute.device), 0
        with OutOfMemoryGuard() as memory:
            ready = collator.submit(ids, seed=0, epoch=0).result()
            if ready.ids:
                inputs = min(budget.held_bytes, ready.nbytes * global_batch_size // len(ready.ids))
                _forward_and_backward(objective, compute, ready.batch)
        network.zero_grad()
        release_memory()
        return None if memory.ran_out else peak() / max(spare - inputs, 1)

    with contextlib.closing(Collator(data, objective, compute)) as collator:
        size = global_batch_size
        for samples in batch_sources(data.dataset):
            size = largest_that_fits(functools.partial(share_of_memory, samples), size)
    log.info(f"--batch-size auto has chosen micro-batches of up to {size:,}.")
    return size


def reserved_bytes(network: nn.Module, trace: Trace, global_batch_size: int) -> int:
    """What a step needs besides its micro-batches, and a worker does not yet hold at its start."""
    state = _STATE_COPIES * sum(x.nbytes for x in trained_parameters(network).values())
    return state + trace.loss_bytes(global_batch_size, global_batch_size)


def largest_that_fits(share_of_memory: Callable[[int], float | None], most: int) -> int:
    """From 1 to `most`. A trial gives the share of the spare memory that it took, or None if it
    ran out.

    Memory grows no faster than the size, so dividing by that share never overshoots. Bisection
    is for whatever else makes a trial fail.
    """
    fits, fails, size = 1, most + 1, min(_GROWTH, most)
    while size > fits:
        share = share_of_memory(size)
        if share is None or share > 1:
            fails, promising = size, most
        else:
            fits, promising = size, min(_GROWTH * size, int(size / max(share, 1e-9)), most)
        size = promising if promising < fails else (fits + fails) // 2
        if size < most and size - fits < fits // _PRECISION:
            break
    return fits


def _forward_and_backward(objective: Objective, compute: Compute, batch: Batch) -> None:
    with torch.compiler.set_stance("force_eager"):
        with compute.autocast():
            encoded = objective.encode_with_targets(objective.to_device(batch, compute))
        outputs = [*encoded.features.values(), encoded.sample_term]
        torch.autograd.backward([x.sum() for x in outputs if x is not None and x.requires_grad])
