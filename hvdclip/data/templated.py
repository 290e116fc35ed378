"""Labelled data as pairs: each template, filled with a sample's class name, is a caption."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hvdclip.data.dataset import Dataset
from hvdclip.data.index.cache import digest_of
from hvdclip.data.sample import BadSample, Sample

PLACEHOLDER = re.compile(r"\{c?\}")

log = logging.getLogger(__name__)


def fill(templates: Sequence[str], names: Iterable[str]) -> list[str]:
    """Name after name."""
    halves = [PLACEHOLDER.split(template) for template in templates]
    return [name.join(parts) for name in names for parts in halves]


class Templated(Dataset):
    def __init__(
        self, dataset: Dataset, names: Sequence[str], templates: Sequence[str], notes: Sequence[str]
    ) -> None:
        """`names` has one for each of the dataset's `classes`. `notes` say how they were chosen."""
        self._dataset, self._names, self._templates = dataset, list(names), list(templates)
        self.remote, info = dataset.remote, dataset.info
        self.info = replace(
            info,
            layout=f"{info.layout}, with captions from templates",
            fingerprint=digest_of(info.fingerprint, self._names, self._templates),
            has_texts=True,
            classes=(),
            multi_label=False,
        )
        for note in notes:
            log.warning("%s", note)
        (example,) = fill(self._templates[:1], self._names[-1:])
        log.info("The class %s gets captions such as %r.", info.classes[-1], example)

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, index: int) -> Sample:
        sample = self._dataset.read(index)
        if not sample.labels:
            raise BadSample("it has no label to make a caption of. Give it one, or remove it.")
        texts = fill(self._templates, (self._names[label] for label in sample.labels))
        return replace(sample, texts=tuple(texts), labels=())

    def locate(self, index: int) -> tuple[str, str]:
        return self._dataset.locate(index)

    def share_memory(self, sharers: int) -> None:
        self._dataset.share_memory(sharers)
