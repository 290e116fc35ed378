"""Keeps one file of class names from relabelling a set that it was not written for.

A file fits any data with as many classes, by their order or by their numbers.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from hvdclip.config.evaluation import TaskConfig
from hvdclip.config.named_values import UNNAMED, by_name, spelled
from hvdclip.config.training import TrainConfig
from hvdclip.data.class_names import ClassFile, match_by_id, plain_name
from hvdclip.errors import UserError
from hvdclip.evaluation.tasks.prompts import read_entries
from hvdclip.evaluation.validation import LabelledSet


def refuse_doubtful_sharing(config: TrainConfig, sets: Sequence[LabelledSet]) -> None:
    """Data without a name may share the file freely, as it has no way to get one of its own."""
    files = by_name(config.validation.classnames)
    sharing = [x for x in sets if x.name == UNNAMED or x.name not in files]
    pairs = [(a, b) for a, b in itertools.permutations(sharing, 2) if a.name and not _alike(a, b)]
    if UNNAMED not in files or not pairs:
        return
    path = files[UNNAMED]
    lines = read_entries(path, "the class names", TaskConfig(reading=config.reading))
    file = ClassFile.of(path, lines)
    for named, other in pairs:
        if not (_spells_out(file, named) and _spells_out(file, other)):
            raise UserError(
                f"--classnames {path} would name the classes of both {named.name}={named.spec} and "
                f"{spelled(other.name, other.spec)}, but their labels do not show that it is meant "
                f"for both. Give each named set its file, as in --classnames {named.name}=FILE. "
                "Several sets may be given the same file in that way."
            )


def _alike(one: LabelledSet, other: LabelledSet) -> bool:
    return one.spec == other.spec or (one.labels == other.labels and not _is_numbered(one))


def _spells_out(file: ClassFile, data: LabelledSet) -> bool:
    """Whether it holds each label, as a name or as an id such as n01440764."""
    if set(map(plain_name, data.labels)) <= set(map(plain_name, file)):
        return True
    return not _is_numbered(data) and match_by_id(file, data.labels) is not None


def _is_numbered(data: LabelledSet) -> bool:
    return all(x.removesuffix(".0").isdecimal() for x in data.labels)
