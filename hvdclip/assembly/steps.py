"""Chooses how a step is taken, after the trials that show what it needs."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

from hvdclip.assembly.parts import RunParts
from hvdclip.assembly.workload import Workload
from hvdclip.config.training import BatchConfig
from hvdclip.errors import UserError
from hvdclip.models.compute import Compute
from hvdclip.models.memory import is_out_of_memory, spare_bytes
from hvdclip.training.adamw import accept_state_of
from hvdclip.training.auto_batch_size import find_batch_size, reserved_bytes
from hvdclip.training.bitwise.arithmetic import align_weights
from hvdclip.training.bitwise.cross_check import CrossCheck
from hvdclip.training.bitwise.graph_budget import GraphBudget
from hvdclip.training.bitwise.step import BitwiseStep
from hvdclip.training.bitwise.trial import try_micro_batch
from hvdclip.training.micro_batch_size import MicroBatchSize, why_cuts_are_fixed
from hvdclip.training.objectives.trace import Trace, first_reached, trace_objective
from hvdclip.training.prefetcher import PrefetchBudget
from hvdclip.training.step import Step, TrainStep

log = logging.getLogger(__name__)

_MARGIN = 1.25  # For what a pass needs besides its graph.


def prepare_step(
    parts: RunParts, bitwise_step: Callable[..., BitwiseStep] = BitwiseStep
) -> tuple[MicroBatchSize, Callable[[], Step[Any]]]:
    """The micro-batch size, and a function that builds the step once the job has been joined."""
    config, workload, compute = parts.setup.config, parts.workload, parts.compute
    trace = _trace(workload, compute, parts.optimizer)
    size = _micro_batch_size(config.batch, workload, trace, compute, parts.budget)
    usual = workload.objective, trace, compute, parts.optimizer, config.gradients
    after_update = [parts.average.update] if parts.average else []
    if not config.batch.bitwise:
        return size, lambda: TrainStep(*usual, overlap=workload.overlap, after_update=after_update)
    if workload.objective.depends_on_shares:
        raise UserError(
            "with aggregate=False the loss takes negatives from a worker's own rows, so --bitwise "
            "cannot hold. Leave one of them out."
        )
    align_weights(workload.objective.network)
    budget = _graph_budget(parts, trace, size)
    checks = CrossCheck(config.exactness.check_every_steps)
    step = bitwise_step(*usual, budget=budget, cross_check=checks, after_update=after_update)
    return size, lambda: step


def _graph_budget(parts: RunParts, trace: Trace, size: MicroBatchSize) -> GraphBudget:
    config, workload = parts.setup.config, parts.workload
    total = config.batch.global_batch_size or size.limit * config.batch.accum_freq
    rows = min(size.limit, total)
    try:
        graph, batch = try_micro_batch(workload.objective, parts.compute, workload.data, rows)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            size.halve(rows, total)  # It raises the message for a size that is fixed.
        raise
    if (megabytes := config.exactness.graph_memory_mb) is not None:
        return GraphBudget(megabytes << 20, graph, batch)
    reserved = reserved_bytes(workload.objective.network, trace, total) + parts.budget.held_bytes
    return GraphBudget(int((spare_bytes(parts.compute.device) - reserved) / _MARGIN), graph, batch)


def _trace(workload: Workload, compute: Compute, optimizer: torch.optim.Optimizer) -> Trace:
    objective, data = workload.objective, workload.data
    trial = functools.partial(trace_objective, objective, compute, data.loader, data.dataset)
    trace = trial()
    accept_state_of(
        optimizer, lambda: first_reached(workload.model.network, workload.given_weights, trial)
    )
    return trace


def _micro_batch_size(
    batch: BatchConfig, workload: Workload, trace: Trace, compute: Compute, budget: PrefetchBudget
) -> MicroBatchSize:
    objective, cuts_matter = workload.objective, workload.depends_on_cuts
    why_fixed = why_cuts_are_fixed(objective.network, batch, depends_on_cuts=cuts_matter)
    if batch.batch_size != "auto":
        limit = batch.batch_size
    elif why_fixed:
        raise UserError(
            f"--batch-size auto would let the amount of memory change the result, because "
            f"{why_fixed}. Give a number."
        )
    else:
        assert batch.global_batch_size is not None
        total = batch.global_batch_size
        if cuts_matter:
            log.warning(
                "this model draws random numbers, as dropout does, and with --batch-size auto the "
                "draws depend on the free memory. For a run that can be repeated, give a number."
            )
        limit = find_batch_size(objective, trace, compute, workload.data, budget, total)
    return MicroBatchSize(limit, compute.device, why_fixed=why_fixed, depends_on_cuts=cuts_matter)
