"""Validation on a user's own dataset: the training loss, and retrieval between the two sides."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hvdclip.data.batch import LoadedBatch, ReadyBatch
from hvdclip.data.custom.loader import CustomLoader
from hvdclip.data.permutation import permute
from hvdclip.data.randomness import seed_generators
from hvdclip.data.sample import BadRecord
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.evaluation.features.items import digests_of
from hvdclip.evaluation.features.table import join_columns
from hvdclip.evaluation.features.widths import narrowed
from hvdclip.evaluation.metrics import ranking
from hvdclip.evaluation.tasks.base import TaskOutput
from hvdclip.evaluation.tasks.retrieval import rank_pairs
from hvdclip.models.compute import Compute
from hvdclip.models.transfer import segment_pin
from hvdclip.training.modes import eval_mode
from hvdclip.training.objectives.base import Objective
from hvdclip.training.objectives.trace import load_some

_DIRECTIONS = ("a_to_b", "b_to_a")


class CustomValidation:
    """Its batches, and the draws for its items, are the same at every call."""

    metrics: Sequence[str] = [
        "val_loss",
        *(f"{x}_{y}" for x in _DIRECTIONS for y in ranking.METRICS),
    ]
    _width: int | None = None

    def __init__(
        self, loader: CustomLoader, objective: Objective, compute: Compute, batch_size: int
    ) -> None:
        """Tries the data at once, so that a mistake in it does not wait for the first epoch."""
        self._loader, self._objective, self._compute = loader, objective, compute
        self.dataset_name, count = loader.dataset.name, len(loader.dataset)
        # In data sorted by class, a batch of neighbours would hold only hard negatives.
        ids = permute(np.arange(count), count, 0)
        self._batches = [ids[start : start + batch_size] for start in range(0, count, batch_size)]
        loader.collate_with(
            lambda rows: (objective.collate(rows), _digests(rows)), segment_pin(compute.device)
        )
        loader.digest_items()
        with (
            eval_mode(objective.network),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
        ):
            batch = objective.collate(load_some(loader, range(count)))
            objective.encode(objective.to_device(batch, compute))

    def at_width(self, width: int) -> CustomValidation:
        """It finds the encoded batches in the same `SharedWork`."""
        task = copy.copy(self)
        task._width = width
        return task

    def run(self, work: SharedWork, output: Path | None = None) -> TaskOutput:
        pieces = work.map("validation", len(self._batches), self._encode_batches)
        bad = [BadRecord(**record) for piece in pieces for record in piece["bad"]]
        if not (filled := [piece["columns"] for piece in pieces if piece["columns"]]):
            raise UserError(
                f"no sample of {self.dataset_name} can be used any more: {bad[0].reason}"
            )
        columns = join_columns(filled)
        (a, firsts), (b, seconds) = (_distinct(columns[x], columns[f"{x}_digests"]) for x in "ab")
        metrics = {"val_loss": columns["loss"].mean().item()}
        pairs = zip(firsts, seconds, strict=True)
        a, b = narrowed(a, self._width), narrowed(b, self._width)
        rankings = rank_pairs(work, f"validation.{self._width}", a, b, pairs, self._compute.device)
        for direction, ranked in zip(_DIRECTIONS, rankings, strict=True):
            metrics |= {f"{direction}_{name}": x for name, x in ranked.metrics().items()}
        scored = TaskOutput(metrics, len(a), bad)
        if copies := sum(ranking.repeated_rows(x).shape[1] for x in (a, b)):
            scored.notes.append(
                f"{copies:,} embedding(s) equal another one, and a tie counts against the model. "
                "If the items repeat an input, choose checkpoints by val_loss."
            )
        return scored

    def _encode_batches(self, mine: Sequence[int]) -> Iterator[dict[str, Any]]:
        with contextlib.closing(self._loader.stream([self._batches[x] for x in mine])) as stream:
            for rows in stream:
                columns = self._encode(rows) if rows.ids else {}
                yield {"columns": columns, "bad": [vars(record) for record in rows.bad]}

    def _encode(self, rows: ReadyBatch) -> dict[str, torch.Tensor]:
        objective, (batch, digests) = self._objective, rows.batch
        self._compute.seed(seed_generators("validation", rows.ids[0]))
        with self._compute.autocast():
            loss, features = objective.evaluate([objective.encode_held_out(batch, self._compute)])
        columns = {"a": features["a"], "b": features["b"]}
        if not all(x.isfinite().all() for x in columns.values()):
            raise UserError(
                f"the model gives non-finite features for {self.dataset_name}, in the batch that "
                f"begins with item {rows.ids[0]}. Check the data and the weights, or try "
                "--precision fp32."
            )
        columns |= {"loss": loss.repeat(len(rows.ids)), **digests}
        # A view would keep the whole batch's shared memory.
        return {k: x.to("cpu", copy=True) for k, x in columns.items()}


def _digests(rows: LoadedBatch) -> dict[str, torch.Tensor]:
    """Tell which rows share an input. Nobody knows which inputs of a user's module make a side."""
    if not rows.samples:
        return {f"{side}_digests": digests_of(map(str, rows.ids)) for side in "ab"}
    inputs = (x if isinstance(x, str) else x.tobytes() for x in rows.inputs)
    captions = (sample.texts[0] for sample in rows.samples)
    return {"a_digests": digests_of(inputs), "b_digests": digests_of(captions)}


def _distinct(vectors: torch.Tensor, digests: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """The first vector of each digest, and each row's place among those."""
    _, firsts, places = np.unique(digests.numpy(), axis=0, return_index=True, return_inverse=True)
    return vectors[firsts], places.ravel().tolist()
