"""Which samples make up each step's batch: a pure function of the seed and the step.

The order depends on the number of samples, and never on their format, their shards or where they
are stored. Stored runs depend on every rule here.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from hvdclip.data.dataset import BLOCK, Dataset
from hvdclip.data.interleaving import interleave
from hvdclip.data.mixture import Mixture, batch_sources
from hvdclip.data.permutation import draw, key_of, permute
from hvdclip.errors import UserError

_FULL_SHUFFLE_UP_TO = 1 << 21
_MIN_OPEN_BLOCKS = 1024
_MIN_TAIL_BATCHES = 8


class Sampler:
    """Goes through the data in passes, each shuffled anew and short of its last N mod B samples.

    An epoch is one pass, unless `epoch_samples` cuts the same sequence of batches differently.
    `block` defaults to that of a dataset from `open_training_dataset`, and then to the data's size.
    With single-source batches, each part of a mixture is cut into batches by itself.
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        seed: int,
        batch_size: int,
        epoch_samples: int | None = None,
        block: int | None = None,
    ) -> None:
        self._seed, sizes, quotas = seed, [len(dataset)], [len(dataset)]
        if isinstance(dataset, Mixture):
            sizes, quotas = [len(part) for part in dataset.parts], dataset.quotas
            block = block or dataset.shuffle_block
        if sum(quotas) < batch_size:
            raise UserError(
                f"the training data has {sum(quotas):,} samples, fewer than one batch of "
                f"{batch_size:,}. Lower --global-batch-size, or add data."
            )
        if epoch_samples is not None and epoch_samples < batch_size:
            raise UserError(
                f"--train-num-samples is {epoch_samples:,}, less than one batch of "
                f"{batch_size:,}. Raise it, or lower --global-batch-size."
            )
        self._sources = [(0, _Shuffle(sizes, quotas, batch_size, block))]
        if len(sources := batch_sources(dataset)) > 1:
            _require_a_batch_of_each(quotas, batch_size)
            self._sources = [
                (ids.start, _Shuffle([len(ids)], [quota], batch_size, block))
                for ids, quota in zip(sources, quotas, strict=True)
            ]
        self._batches = [shuffle.batches for _, shuffle in self._sources]
        self.steps_per_epoch = epoch_samples // batch_size if epoch_samples else sum(self._batches)

    def batch(self, epoch: int, epoch_step: int) -> np.ndarray:
        """The int64 ids of one global batch."""
        step = epoch * self.steps_per_epoch + epoch_step
        data_pass, pass_step = divmod(step, sum(self._batches))
        key = key_of(self._seed, data_pass)
        if len(self._sources) == 1:
            return self._sources[0][1].batch(pass_step, key)
        return self._batch_of(*interleave(pass_step, self._batches, key_of(key, "sources")), key)

    def first_batches(self) -> dict[int, np.ndarray]:
        """By source, where each batch has one source, and otherwise the very first under 0."""
        if len(self._sources) == 1:
            return {0: self.batch(0, 0)}
        key = key_of(self._seed, 0)
        return {x: self._batch_of(x, 0, key) for x, count in enumerate(self._batches) if count}

    def _batch_of(self, source: int, number: int, key: int) -> np.ndarray:
        first, shuffle = self._sources[source]
        return first + shuffle.batch(number, key_of(key, "source", source))


def _require_a_batch_of_each(quotas: Sequence[int], batch_size: int) -> None:
    for number, quota in enumerate(quotas, 1):
        if 0 < quota < batch_size:
            raise UserError(
                f"dataset {number} of --train-data gives {quota:,} samples to a pass, so "
                f"--single-source-batches cannot fill a batch of {batch_size:,} from it. Lower "
                "--global-batch-size, or raise its --train-data-upsampling-factors."
            )


class _Shuffle:
    """One pass over datasets of these sizes, of which it takes their quotas."""

    def __init__(
        self, sizes: list[int], quotas: list[int], batch_size: int, block: int | None
    ) -> None:
        self._sizes, self._quotas, self._total = sizes, quotas, sum(quotas)
        self._batch_size, self.batches = batch_size, self._total // batch_size
        self._block = block or (1 if self._total <= _FULL_SHUFFLE_UP_TO else BLOCK)

    def batch(self, number: int, key: int) -> np.ndarray:
        positions = number * self._batch_size + np.arange(self._batch_size, dtype=np.int64)
        if self._block == 1:
            places = permute(positions, self._total, key)
        else:
            places = self._shuffle_by_blocks(positions, key)
        return places if self._quotas == self._sizes else self._weigh(places, key)

    def _shuffle_by_blocks(self, positions: np.ndarray, key: int) -> np.ndarray:
        """Keeps at least 1,024 random blocks open, and takes a batch's samples from distinct ones.

        A lane uses up one block after another, a sample each round. It always feeds the same
        place in the batch, so only one worker reads each block, and lanes change blocks in
        different rounds, so reading is steady. The tail, which cannot fill every lane, is
        shuffled in full.
        """
        size, batch, block = self._total, self._batch_size, self._block
        depth = -(-_MIN_OPEN_BLOCKS // batch)
        lanes, blocks = depth * batch, size // block
        rounds = max(0, size - _MIN_TAIL_BATCHES * batch) // (lanes * block) * block
        body = rounds * lanes
        if positions[0] >= body:
            places = body + permute(positions - body, size - body, key_of(key, "tail"))
            return _permute_blocks(places, size, block, key)
        turn, slot = positions // lanes, positions % batch
        shift = draw(turn * batch + slot, depth, key_of(key, "mates"))
        lane = (positions // batch + shift) % depth * batch + slot
        turn = (turn + draw(lane, block, key_of(key, "stagger"))) % rounds
        chosen = permute(turn // block * lanes + lane, blocks, key)
        return chosen * block + (turn + draw(chosen, block, key_of(key, "start"))) % block

    def _weigh(self, places: np.ndarray, key: int) -> np.ndarray:
        """A dataset fills its quota with full copies of itself, then a part drawn each pass."""
        ids = np.empty_like(places)
        ends = list(itertools.accumulate(self._quotas))
        parts = np.searchsorted(ends, places, side="right")
        for part in map(int, np.unique(parts)):
            size, quota = self._sizes[part], self._quotas[part]
            own = places[parts == part] - (ends[part] - quota)
            drawn = own >= quota - quota % size
            own %= size
            own[drawn] = _permute_blocks(own[drawn], size, self._block, key_of(key, part))
            if self._block > 1:  # Or the samples after the last full block would never be drawn.
                own[drawn] = (own[drawn] + key_of(key, part, "turn") % size) % size
            ids[parts == part] = own + sum(self._sizes[:part])
        return ids


def _permute_blocks(places: np.ndarray, size: int, block: int, key: int) -> np.ndarray:
    """Moves full blocks; the samples after the last of them stay."""
    moved, full = places.copy(), places < size - size % block
    moved[full] = permute(places[full] // block, size // block, key) * block + places[full] % block
    return moved
