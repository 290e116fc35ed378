"""What one trial pass over a few samples tells about an objective."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from hvdclip.data.batch import BatchLoader, LoadedBatch
from hvdclip.data.dataset import Dataset
from hvdclip.data.mixture import batch_sources
from hvdclip.distributed.group import SingleProcess
from hvdclip.errors import UserError, describe_error
from hvdclip.losses.tiles import CPU_TILING, GPU_TILING
from hvdclip.models.compute import Compute
from hvdclip.training.modes import eval_mode
from hvdclip.training.objectives.base import Batch, Objective

log = logging.getLogger(__name__)

_COPIES = (1, 32, 512)


@dataclass(frozen=True)
class Trace:
    parameters: dict[str, nn.Parameter]
    """Those that the trial reaches. Other samples, or train mode, may reach more."""
    no_features: dict[str, Tensor]
    """The features of an empty share, which towers cannot make."""
    has_sample_term: bool

    def loss_bytes(self, rows: int, global_rows: int) -> int:
        """Roughly what a tiled loss takes: gathered features, their gradients, and tiles."""
        features = self.no_features.values()
        row = sum(x.shape[1:].numel() * x.element_size() for x in features)
        tiling = GPU_TILING if any(x.is_cuda for x in features) else CPU_TILING
        cells = min(rows * global_rows, tiling.kept_cells) if row else 0
        return 3 * global_rows * row + 6 * cells


def trace_objective(
    objective: Objective, compute: Compute, loader: BatchLoader, dataset: Dataset
) -> Trace:
    """Changes neither weights nor statistics, calls no collective, and warms the worker up."""
    trials = (load_some(loader, ids) for ids in batch_sources(dataset))
    traces = [_trace_batch(objective, compute, objective.collate(rows)) for rows in trials]
    reached = {name for trace in traces for name in trace.parameters}
    return Trace(
        {name: x for name, x in objective.network.named_parameters() if name in reached},
        {name: x for trace in traces for name, x in trace.no_features.items()},
        any(trace.has_sample_term for trace in traces),
    )


def _trace_batch(objective: Objective, compute: Compute, batch: Batch) -> Trace:
    with eval_mode(objective.network), torch.compiler.set_stance("force_eager"), compute.autocast():
        encoded = objective.encode_with_targets(objective.to_device(batch, compute))
    terms = [] if encoded.sample_term is None else [encoded.sample_term]
    if encoded.features:
        terms.append(trial_loss(objective, encoded.features | objective.arguments()))
    reached = leaves_of(terms)
    parameters = {k: x for k, x in objective.network.named_parameters() if x in reached}
    if not parameters:
        raise UserError("nothing is left to train. Lock fewer layers.")
    no_features = {name: x.detach()[:0].clone() for name, x in encoded.features.items()}
    return Trace(parameters, no_features, encoded.sample_term is not None)


def trial_loss(objective: Objective, inputs: dict[str, Tensor]) -> Tensor:
    """The global term of a few samples, which are repeated for a loss that needs more of them."""
    for copies in _COPIES:
        repeated = {
            name: x if name.startswith("logit_") else torch.cat([x] * copies)
            for name, x in inputs.items()
        }
        try:
            return objective.global_term(repeated, SingleProcess())
        except (UserError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            failure = error
    raise UserError(f"the loss failed on a trial batch: {describe_error(failure)}.") from failure


def first_reached(
    network: nn.Module, given_weights: Callable[[], dict[str, Tensor]], trial: Callable[[], Trace]
) -> dict[str, nn.Parameter]:
    """What the trial reached when the run began. A router chooses by its weights."""
    try:
        given = given_weights()
    except UserError:
        log.warning(
            "the model that the run began with has gone. If it has a router, the optimiser's "
            "moments may now go to other experts than they came from."
        )
        return trial().parameters
    now = {name: x.to("cpu", copy=True) for name, x in network.state_dict().items()}
    network.load_state_dict(given)
    try:
        return trial().parameters
    finally:
        network.load_state_dict(now)


def load_some(loader: BatchLoader, samples: range, first_try: int = 2) -> LoadedBatch:
    """Usable samples from all over these."""
    for count in (first_try, 16, 128):
        ids = np.linspace(samples[0], samples[-1], min(count, len(samples)), dtype=np.int64)
        if (rows := loader.submit(ids, seed=0, epoch=0).result()).ids:
            return rows
    first = rows.bad[0]
    raise UserError(
        f"none of {len(rows.bad)} samples from all over the data can be used. The first is "
        f"{first.file}, {first.row}: {first.reason} For files, `hvdclip check` lists all."
    )


def leaves_of(outputs: list[Tensor]) -> set[Tensor]:
    waiting = [x.grad_fn for x in outputs if x.grad_fn is not None]
    seen = set(waiting)
    while waiting:
        fresh = {x for x, _ in waiting.pop().next_functions if x is not None} - seen
        seen |= fresh
        waiting += fresh
    return {node.variable for node in seen if hasattr(node, "variable")}


def running_statistics(network: nn.Module) -> list[Tensor]:
    tracking = (x for x in network.modules() if getattr(x, "track_running_stats", False))
    return [buffer for module in tracking for buffer in module.buffers(recurse=False)]


def depends_on_cuts(network: nn.Module) -> bool:
    """Whether it has dropout of some kind or batch norm."""
    rates = ("p", "prob", "drop_prob", "dropout", "attention_dropout", "layerdrop")
    found = (getattr(module, name, 0) for module in network.modules() for name in rates)
    return bool(running_statistics(network)) or any(isinstance(x, float) and x > 0 for x in found)
