"""Several datasets as one."""

from __future__ import annotations

import bisect
import copy
import dataclasses
import itertools
from collections.abc import Callable, Sequence

from hvdclip.data.dataset import Dataset, DatasetInfo
from hvdclip.data.index.cache import digest_of
from hvdclip.data.index.stats import sorted_classes
from hvdclip.data.sample import Sample


class Mixture(Dataset):
    """The parts end to end. `Sampler` gives each part its quota of every pass over the data."""

    def __init__(
        self,
        parts: Sequence[Dataset],
        factors: Sequence[float] | None = None,
        shuffle_block: int | None = None,
        *,
        single_source_batches: bool = False,
    ) -> None:
        self.shuffle_block, self.single_source_batches = shuffle_block, single_source_batches
        self._take(parts)
        weighted = zip(parts, factors or [1] * len(parts), strict=True)
        self.quotas = [max(round(len(part) * x), int(x > 0)) for part, x in weighted]
        self.remote = any(part.remote for part in parts)
        self.share_memory(max(1, sum(part.remote for part in parts)))
        self._starts = [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def source_of(self, index: int) -> int:
        """The number of the part that holds this sample."""
        return bisect.bisect_right(self._starts, index) - 1

    def map_parts(self, change: Callable[[Dataset], Dataset]) -> Mixture:
        """With each part replaced by one that has the same samples."""
        parts = list(map(change, self.parts))
        if parts == list(self.parts):
            return self
        changed = copy.copy(self)  # Building it anew would share out the parts' memory again.
        changed._take(parts)
        return changed

    def _take(self, parts: Sequence[Dataset]) -> None:
        self.parts = parts
        self.info = parts[0].info if len(parts) == 1 else _joint_info([x.info for x in parts])
        self._numbers = {name: number for number, name in enumerate(self.info.classes)}

    def _find(self, index: int) -> tuple[Dataset, int]:
        number = self.source_of(index)
        return self.parts[number], index - self._starts[number]

    def read(self, index: int) -> Sample:
        part, own = self._find(index)
        sample = part.read(own)
        if not sample.labels or part.info is self.info or part.info.classes == self.info.classes:
            return sample
        names = [part.info.classes[label] for label in sample.labels if self._numbers]
        return dataclasses.replace(sample, labels=tuple(self._numbers[name] for name in names))

    def locate(self, index: int) -> tuple[str, str]:
        part, own = self._find(index)
        return part.locate(own)

    def key_of(self, index: int) -> str:
        part, own = self._find(index)
        return part.key_of(own)

    def share_memory(self, sharers: int) -> None:
        for part in self.parts:
            part.share_memory(sharers)


def batch_sources(dataset: Dataset) -> list[range]:
    """The ranges of ids, within one of which each training batch lies."""
    if not (isinstance(dataset, Mixture) and dataset.single_source_batches):
        return [range(len(dataset))]
    ends = itertools.accumulate(map(len, dataset.parts), initial=0)
    return [range(*x) for x in itertools.pairwise(ends)]


def _joint_info(infos: list[DatasetInfo]) -> DatasetInfo:
    """Classes are matched by name. It has captions, scores or labels if every part has."""
    classes = infos[0].classes if all(x.classes for x in infos) else ()
    if classes and any(x.classes != classes for x in infos):
        classes = tuple(sorted_classes({name for x in infos for name in x.classes}))
    bounds = [bound for x in infos for bound in x.score_bounds or ()]
    values = {value for x in infos for value in x.score_values or ()}
    return DatasetInfo(
        layout=" + ".join(x.layout for x in infos),
        modality=infos[0].modality,
        fingerprint=digest_of([x.fingerprint for x in infos]),
        has_texts=all(x.has_texts for x in infos),
        has_negatives=any(x.has_negatives for x in infos),
        has_scores=all(x.has_scores for x in infos),
        has_questions=all(x.has_questions for x in infos),
        has_answers=all(x.has_answers for x in infos),
        classes=classes,
        unused_numbers=frozenset(classes).difference(
            *(set(x.classes) - x.unused_numbers for x in infos)
        ),
        multi_label=bool(classes) and any(x.multi_label for x in infos),
        templates=infos[0].templates,
        score_bounds=(min(bounds), max(bounds)) if bounds else None,
        score_values=tuple(sorted(values)) if all(x.score_values for x in infos) else None,
        columns=infos[0].columns,
        remarks=infos[0].remarks,
        listed_files=sum(x.listed_files for x in infos),
        missing_files=frozenset().union(*(x.missing_files for x in infos)),
        warnings=tuple(warning for x in infos for warning in x.warnings),
    )
