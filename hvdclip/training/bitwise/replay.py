"""The parts with which the trainer takes a run's steps again, compares them, and writes nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hvdclip.distributed.group import Group
from hvdclip.errors import DataUnavailable, JobStop
from hvdclip.losses.by_sample import collecting_sample_losses
from hvdclip.runs.layout import Record
from hvdclip.training.batch_stats import BatchStats
from hvdclip.training.bitwise.cache import BitwiseCache
from hvdclip.training.bitwise.step import BitwiseOutput, BitwiseStep
from hvdclip.training.gradient_cache import Key
from hvdclip.training.prefetcher import Prefetcher
from hvdclip.training.resume.identity import Identity
from hvdclip.training.resume.opening import Opening
from hvdclip.training.run_directory import NoRunDirectory
from hvdclip.training.state import TrainState
from hvdclip.training.step import StepOutput, Summed
from hvdclip.training.stopwatch import Stopwatch


class ReplayDiffers(JobStop):
    """A step of the replay does not have the bits that the run recorded."""

    exit_code = 1


class ReplayStep(BitwiseStep):
    def __init__(self, *parts: Any, records: Mapping[int, Record], shown: int, **more: Any) -> None:
        """`records` are those of the steps to take. It ranks the samples of the last."""
        super().__init__(*parts, **more)
        self._records, self._last, self._shown = records, max(records), shown
        self.highest: list[Record] | None = None
        """Once it has taken the last step: the `id`, `loss` and `gradient` of its samples."""

    def step(
        self,
        group: Group,
        batches: Prefetcher,
        gather_stats: Callable[[DataUnavailable | None], BatchStats],
        *,
        lr: float,
        key: Key,
        watch: Stopwatch,
    ) -> tuple[StepOutput, BatchStats]:
        output, stats = super().step(group, batches, gather_stats, lr=lr, key=key, watch=watch)
        if not stats.samples:  # It has sought no gradient, so nothing has been compared.
            self._compare(self._records[key[1] + 1], BitwiseOutput(), stats)
        return output, stats

    def _find_gradients(
        self,
        group: Group,
        batches: Prefetcher,
        cache: BitwiseCache,
        stats: BatchStats,
        watch: Stopwatch,
    ) -> Summed | None:
        with collecting_sample_losses() as losses:
            summed = super()._find_gradients(group, batches, cache, stats, watch)
        if summed and summed.output.is_finite():
            assert isinstance(summed.output, BitwiseOutput)
            self._compare(self._records[step := cache.key[1] + 1], summed.output, stats)
            if step == self._last:
                own = [x for micro_batch in batches.loaded() for x in micro_batch.ids]
                ids = group.gather(torch.tensor(own, dtype=torch.int64), "replay.ids").tolist()
                self.highest = self._rank(ids, losses, cache.whole.features)
        return summed

    def _compare(self, record: Record, output: BitwiseOutput, stats: BatchStats) -> None:
        step, first = record["step"], min(self._records)
        if all(record[x] == getattr(output, x) for x in ("grad_digest", "loss", "grad_norm")):
            return
        if record["batch_digest"] != stats.digest:
            cause = (
                f"It has other samples: {record['samples']} were usable in the run, and "
                f"{stats.samples} are now. Restore the data as it was."
            )
        else:
            cause = (
                f"The run had a loss of {record['loss']!r} and a gradient norm of "
                f"{record['grad_norm']!r}, and the replay has {output.loss!r} and "
                f"{output.grad_norm!r}. If the data and the code are unchanged, one of the two has "
                "computed wrong numbers, and a replay on another machine shows which."
            )
        before = f" Those from step {first} up to it match." if step > first else ""
        raise ReplayDiffers(f"step {step} is the first that differs from the run.{before} {cause}")

    def _rank(
        self, ids: list[int], losses: list[Tensor], features: Mapping[str, Tensor]
    ) -> list[Record]:
        """By the gradient of their features, where the loss is not a sum over samples."""
        grads = [x.grad for name, x in features.items() if name in ("a", "b")]
        norms = torch.cat([x for x in grads if x is not None], dim=1).norm(dim=1)
        norms = norms / self.scaler.scale
        losses = [x for x in losses if x.shape == norms.shape]
        keys = torch.stack(losses).mean(0) if losses else norms
        rows = keys.argsort(descending=True, stable=True)[: self._shown].tolist()
        return [
            {"id": ids[x], "loss": float(keys[x]) if losses else None, "gradient": float(norms[x])}
            for x in rows
        ]


class ReplayDirectory(NoRunDirectory):
    """The run may be in training, so it takes no lease."""

    def __init__(self, state: TrainState, identity: Identity, checkpoint: Path) -> None:
        super().__init__(state, identity)
        self._checkpoint = str(checkpoint)

    def open(self, group: Group) -> Opening:
        return Opening(self._identity, group.run_on_rank0(lambda: self._checkpoint, "replay.open"))
