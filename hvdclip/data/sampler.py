"""Which samples make up each step's batch: a pure function of the seed and the step.

The order depends on the number of samples, and never on their format, their shards or where they
are stored. Stored runs depend on every rule here.
"""

from __future__ import annotations

import itertools

import numpy as np

from hvdclip.data.dataset import BLOCK, Dataset
from hvdclip.data.mixture import Mixture
from hvdclip.data.permutation import draw, key_of, permute
from hvdclip.errors import UserError

_FULL_SHUFFLE_UP_TO = 1 << 21
_MIN_OPEN_BLOCKS = 1024
_MIN_TAIL_BATCHES = 8


class Sampler:
    """Goes through the data in passes, each shuffled anew and short of its last N mod B samples.

    An epoch is one pass, unless `epoch_samples` cuts the same sequence of batches differently.
    `block` defaults to that of a dataset from `open_training_dataset`, and then to the data's size.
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
        self._seed, self._batch_size = seed, batch_size
        self._sizes = self._quotas = [len(dataset)]
        if isinstance(dataset, Mixture):
            self._sizes, self._quotas = [len(part) for part in dataset.parts], dataset.quotas
            block = block or dataset.shuffle_block
        self._total = sum(self._quotas)
        self._block = block or (1 if self._total <= _FULL_SHUFFLE_UP_TO else BLOCK)
        if self._total < batch_size:
            raise UserError(
                f"the training data has {self._total:,} samples, fewer than one batch of "
                f"{batch_size:,}. Lower --global-batch-size, or add data."
            )
        if epoch_samples is not None and epoch_samples < batch_size:
            raise UserError(
                f"--train-num-samples is {epoch_samples:,}, less than one batch of "
                f"{batch_size:,}. Raise it, or lower --global-batch-size."
            )
        self.steps_per_epoch = (epoch_samples or self._total) // batch_size

    def batch(self, epoch: int, epoch_step: int) -> np.ndarray:
        """The int64 ids of one global batch."""
        step = epoch * self.steps_per_epoch + epoch_step
        data_pass, pass_step = divmod(step, self._total // self._batch_size)
        positions = pass_step * self._batch_size + np.arange(self._batch_size, dtype=np.int64)
        key = key_of(self._seed, data_pass)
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
