"""Finds the sample and the tower behind a loss that is not finite."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
import torch

from hvdclip.data.batch import LoadedBatch
from hvdclip.data.dataset import Dataset
from hvdclip.distributed.group import Group
from hvdclip.models.compute import Compute
from hvdclip.training.modes import eval_mode
from hvdclip.training.objectives.base import Batch, Objective
from hvdclip.training.prefetcher import MicroBatch

_LOWER_THE_LR = "Try a lower --lr, a longer --warmup or --grad-clip-norm."


def explain_non_finite(
    group: Group,
    objective: Objective,
    compute: Compute,
    dataset: Dataset,
    micro_batches: Iterable[MicroBatch],
    load: Callable[[np.ndarray], LoadedBatch],
) -> str:
    """The cause and the remedy, in sentences. Every worker must call it.

    Samples are encoded one by one, since attention or batch norm can spread a NaN to others.
    `load` gives them again as this step had them.
    """

    def first_non_finite(batch: Batch) -> str | None:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), compute.autocast():
            features = objective.encode_with_targets(objective.to_device(batch, compute)).features
        names = [x for x in objective.embeddings if x in features]
        return next((x for x in names if not features[x].isfinite().all()), None)

    def alone(sample: int) -> str | None:
        rows = load(np.array([sample]))
        return first_non_finite(objective.collate(rows)) if rows.ids else None

    with eval_mode(objective.network):
        work = [(x.ids, first_non_finite(x.batch)) for x in micro_batches]
        spoiled = [ids for ids, name in work if name]
        suspects = spoiled[0] if spoiled else []
        mine = [(sample, name) for sample in suspects if (name := alone(sample))]
    some_are_finite = len(mine) < len(suspects) or len(spoiled) < len(work)
    answers = group.gather_values((mine, some_are_finite), "non_finite")
    culprits = [culprit for part, _ in answers for culprit in part]
    if not culprits:
        return _LOWER_THE_LR
    sample, name = culprits[0]
    file, row = dataset.locate(sample)
    cause = f"The {objective.embeddings[name]} is not finite for {file}, {row}"
    if not any(finite for _, finite in answers):
        return f"{cause}, nor are the other samples' embeddings. {_LOWER_THE_LR}"
    return (
        f"{cause}{', and for more samples' * (len(culprits) > 1)}. Look at that sample, and at "
        "the weights that it uses. If both are fine, try --precision fp32 or a lower --lr."
    )
