"""Loads micro-batches of a user's own dataset in the background."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hvdclip.data.batch import Key, LoadedBatch, Transform
from hvdclip.data.custom.dataset import CustomDataset
from hvdclip.data.custom.fingerprint import digest_items
from hvdclip.data.forks.child import stop_if_cancelled
from hvdclip.data.loader import Loader
from hvdclip.data.pooled_loader import PooledLoader
from hvdclip.data.randomness import seed_generators
from hvdclip.data.sample import BadRecord, BadSample
from hvdclip.errors import UserError, describe_error

Load = Callable[[CustomDataset, list[int]], LoadedBatch]


@dataclass(frozen=True)
class CollatedBatch(LoadedBatch):
    collated: Any = None
    """What `collate_fn` made of the usable items."""


@dataclass(frozen=True)
class Collate:
    """For a user's own module, which takes the items as they are."""

    collate_fn: Callable[[list[Any]], Any]

    def __call__(self, dataset: CustomDataset, ids: list[int]) -> CollatedBatch:
        items, usable, bad = [], [], []
        for index in ids:
            stop_if_cancelled()
            try:
                items.append(dataset.item(index))
                usable.append(index)
            except BadSample as defect:
                bad.append(BadRecord(index, *dataset.locate(index), str(defect)))
        seed_generators("collate", *dataset.key, ids[0])
        try:
            return CollatedBatch(usable, [], [], bad, self.collate_fn(items) if items else None)
        except Exception as error:
            raise UserError(
                f"items of {dataset.name}, such as {usable[0]}, cannot be collated: "
                f"{describe_error(error)}. Return tensors of one shape, or give a collate_fn that "
                "takes these."
            ) from error


@dataclass(frozen=True)
class Decode:
    """For a model that hvdclip builds, which takes the items as it would a table's rows."""

    transform: Transform
    side_transforms: Mapping[str, Transform] = field(default_factory=dict)

    def __call__(self, dataset: CustomDataset, ids: list[int]) -> LoadedBatch:
        seed, epoch = dataset.key
        with Loader(
            dataset, self.transform, workers=0, side_transforms=self.side_transforms
        ) as loader:
            return loader.submit(ids, seed=seed, epoch=epoch).result()


class CustomLoader(PooledLoader):
    """This process reads no item unless there are no workers, so a file that `__getitem__` opens on
    first use is never shared between them."""

    def __init__(self, dataset: CustomDataset, load: Load, *, workers: int) -> None:
        super().__init__(_KeyedLoad(dataset, load), workers)
        self.dataset = dataset

    def digest_items(self) -> dict[str, str]:
        """Every process takes them, and so learns of a sample that can be read."""
        pool = self._pool()
        futures = [
            pool.submit(_digest, finish=lambda answer: answer.value, process=number)
            for number in range(max(1, len(pool)))
        ]
        return [future.result() for future in futures][-1]


@dataclass(frozen=True)
class _KeyedLoad:
    dataset: CustomDataset
    load: Load

    def __call__(self, ids: list[int], key: Key) -> LoadedBatch:
        self.dataset.key = key
        return self.load(self.dataset, ids)


def _digest(subject: tuple[_KeyedLoad, Any]) -> dict[str, str]:
    return digest_items(subject[0].dataset)
