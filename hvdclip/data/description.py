"""Says what was taken for what in a dataset, so that a wrong guess is seen at once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from hvdclip.data.dataset import Dataset, DatasetInfo
from hvdclip.data.modalities.registry import find_modality
from hvdclip.data.sample import BadSample, Sample

_SAMPLES_TRIED = 20
_SHOWN_CHARACTERS = 80
_SHOWN_ITEMS = 2


def examples(dataset: Dataset, count: int) -> list[dict[str, Any]]:
    """The first samples that can be read."""
    found: list[dict[str, Any]] = []
    for index in range(min(len(dataset), _SAMPLES_TRIED)):
        if len(found) < count:
            with contextlib.suppress(BadSample):
                found.append(_example(dataset.read(index), dataset.info))
    return found


def _example(sample: Sample, info: DatasetInfo) -> dict[str, Any]:
    parts: dict[str, Any] = {"file": sample.key, "captions": list(sample.texts)}
    if isinstance(sample.content, str) and find_modality(info.modality).is_text:
        parts = {"anchor": sample.content, "positive": "".join(sample.texts[:1])}
    parts |= {"question": sample.question, "answers": list(sample.answers)}
    parts["labels"] = [info.classes[label] for label in sample.labels]
    parts = {name: value for name, value in parts.items() if value}
    if "positive" in parts:
        parts["negatives"] = list(sample.negatives)
    return parts if sample.score is None else parts | {"score": sample.score}


def describe(dataset: Dataset) -> Iterator[tuple[str, str]]:
    """Lines with a heading each. Cells are shown as `repr` does, so none can steer a terminal."""
    info = dataset.info
    roles = (f"{role}: {' and '.join(names)}" for role, names in info.columns.items())
    if info.columns:
        yield "columns", printable(", ".join(roles))
    yield from ((heading, printable(text)) for heading, text in info.remarks)
    for example in examples(dataset, 1):
        yield "example", ", ".join(f"{name} {_brief(x)}" for name, x in example.items() if x != [])


def _brief(value: Any) -> str:
    if isinstance(value, list):
        more = f" and {len(value) - _SHOWN_ITEMS} more" * (len(value) > _SHOWN_ITEMS)
        return ", ".join(map(_brief, value[:_SHOWN_ITEMS])) + more
    if isinstance(value, str) and len(value) > _SHOWN_CHARACTERS:
        value = f"{value[:_SHOWN_CHARACTERS]}..."
    return repr(value)


def printable(line: str) -> str:
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in line)
