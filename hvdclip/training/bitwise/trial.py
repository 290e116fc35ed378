"""Tries a whole micro-batch twice before a worker joins: does it repeat, and how large is it?"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from hvdclip.data.mixture import batch_sources
from hvdclip.elastic.replicas import checksum
from hvdclip.errors import UserError
from hvdclip.models.compute import Compute
from hvdclip.training.bitwise.arithmetic import deterministic_kernels
from hvdclip.training.bitwise.statistics import StepStatistics
from hvdclip.training.gradient_cache import seed_step
from hvdclip.training.objectives.base import Batch, Objective
from hvdclip.training.objectives.nested import tensor_bytes
from hvdclip.training.objectives.trace import running_statistics, trial_loss
from hvdclip.training.train_data import Collator, TrainData


def try_micro_batch(
    objective: Objective, compute: Compute, data: TrainData, rows: int
) -> tuple[int, int]:
    """The bytes of the largest graph, and of its micro-batch. It changes no weight or buffer."""
    sizes = [(0, 0)]
    with contextlib.closing(Collator(data, objective, compute)) as collator:
        for samples in batch_sources(data.dataset):
            ids = np.linspace(samples[0], samples[-1], min(rows, len(samples)), dtype=np.int64)
            first, second = (collator.submit(ids, seed=0, epoch=0).result() for _ in range(2))
            if len(first.ids) > (rows > 1):  # Batch norm may refuse a single row.
                graph = _require_same_bits(objective, compute, first.batch, second.batch)
                sizes.append((graph * rows // len(first.ids), tensor_bytes(first.batch)))
    return max(sizes)


def _require_same_bits(objective: Objective, compute: Compute, first: Batch, second: Batch) -> int:
    saved: dict[int, int] = {}
    passes = functools.partial(_both_passes, objective, compute)
    with deterministic_kernels():
        one = passes(first, _counting_saved(objective.network, saved))
        other = passes(second, contextlib.nullcontext())
    if differing := [name for name in one if one[name] != other.get(name)]:
        raise UserError(
            f"--bitwise needs the same bits from the same samples, but two trials differ in "
            f"{differing[0]}. Look for an operation that is not deterministic, or for data, a "
            "model or a loss that keeps state or has a random generator of its own."
        )
    return sum(saved.values())


def _both_passes(
    objective: Objective,
    compute: Compute,
    batch: Batch,
    watching: contextlib.AbstractContextManager[None],
) -> dict[str, int]:
    """The checksums of all that they compute, by a name for messages."""
    network = objective.network
    statistics = StepStatistics(running_statistics(network))
    network.zero_grad()
    try:
        seed_step(compute, (0, 0), "trial")
        with watching, compute.autocast():
            encoded = objective.encode_with_targets(objective.to_device(batch, compute))
        loss = trial_loss(objective, encoded.features | objective.arguments())
        loss = loss if encoded.sample_term is None else loss + encoded.sample_term
        loss.backward()
        found = {f"the feature {name}": x for name, x in encoded.features.items()}
        found["the loss"] = loss
        grads = ((name, x.grad) for name, x in network.named_parameters())
        found |= {f"the gradient of {name}": x for name, x in grads if x is not None}
        return {name: checksum({"": x.detach()}) for name, x in found.items()}
    finally:
        statistics.take_change()
        network.zero_grad()


@contextlib.contextmanager
def _counting_saved(network: nn.Module, saved: dict[int, int]) -> Iterator[None]:
    """Notes the bytes of what autograd saves, by address, except for the weights."""
    weights = {x.untyped_storage().data_ptr() for x in network.parameters()}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in weights:
                saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield
