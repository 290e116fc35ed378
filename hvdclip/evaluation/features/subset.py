"""Some of a dataset's samples, in another order or with other class numbers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from hvdclip.data.dataset import Dataset
from hvdclip.data.index.cache import digest_of
from hvdclip.data.sample import Sample


class Subset(Dataset):
    """Sample i is the dataset's `ids[i]`. With `numbers`, its label x becomes `numbers[x]`."""

    def __init__(self, dataset: Dataset, ids: list[int], numbers: Sequence[int] = ()) -> None:
        self._dataset, self.ids, self._numbers = dataset, ids, list(numbers)
        self.remote = dataset.remote
        fingerprint = digest_of(dataset.info.fingerprint, ids, self._numbers)
        self.info = dataclasses.replace(dataset.info, fingerprint=fingerprint)

    def __len__(self) -> int:
        return len(self.ids)

    def read(self, index: int) -> Sample:
        sample = self._dataset.read(self.ids[index])
        if not self._numbers:
            return sample
        return dataclasses.replace(sample, labels=tuple(self._numbers[x] for x in sample.labels))

    def locate(self, index: int) -> tuple[str, str]:
        return self._dataset.locate(self.ids[index])

    def share_memory(self, processes: int) -> None:
        self._dataset.share_memory(processes)
