"""The class names and templates of a zero-shot classifier, or of captions made from labels."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from hvdclip.config.evaluation import TaskConfig
from hvdclip.data.class_names import (
    ClassFile,
    count_from_one,
    doubts_about_zero,
    match_by_id,
    plain_name,
)
from hvdclip.data.dataset import Dataset, DatasetInfo
from hvdclip.data.modalities.registry import find_modality
from hvdclip.data.templated import PLACEHOLDER, Templated, fill
from hvdclip.errors import UserError
from hvdclip.textfiles import read_lines

_IMAGENET_CLASSES = 1000
_MOST_PROMPTS = 5_000_000


@dataclass(frozen=True)
class Prompts:
    classes: list[str]
    numbers: list[int]
    """For each of the data's labels, its place in `classes`."""
    templates: list[str]
    notes: list[str]

    def texts(self) -> list[str]:
        """Class after class."""
        return fill(self.templates, self.classes)


def choose_prompts(config: TaskConfig, info: DatasetInfo) -> Prompts:
    """From the flags, else from the data, else from open_clip."""
    classes, numbers, notes = _choose_classes(config, info)
    if len(classes) < 2 and not info.multi_label:
        raise UserError(
            f"{config.data} has the single class {classes[0]!r}, so any model would score 100%. "
            "List it with the classes to tell it from in --classnames."
        )
    templates = _choose_templates(config, info)
    if len(classes) * len(templates) > _MOST_PROMPTS:
        raise UserError(
            f"{len(classes):,} classes with {len(templates):,} templates make over "
            f"{_MOST_PROMPTS:,} prompts. Give fewer --templates."
        )
    return Prompts(classes, numbers, templates, notes)


def caption_labels(config: TaskConfig, dataset: Dataset) -> Dataset:
    """With `--templates`, data that has labels and no captions gets those that they make."""
    info = dataset.info
    if not config.templates or info.has_texts or not info.classes:
        return dataset
    classes, numbers, notes = _choose_classes(config, info)
    templates = _choose_templates(config, info)
    return Templated(dataset, [classes[x] for x in numbers], templates, notes)


def read_entries(path: str, what: str, config: TaskConfig) -> list[str]:
    """`--encoding` is that of the data, so it applies to this file only if it is not UTF-8."""
    with contextlib.suppress(UserError):
        return read_lines(path, what, "utf-8")
    return read_lines(path, what, config.reading.encoding)


def _choose_classes(
    config: TaskConfig, info: DatasetInfo
) -> tuple[list[str], list[int], list[str]]:
    """The classes, the class of each of the data's labels, and notes."""
    own = list(info.classes)
    if config.classnames:
        return _classes_from_file(config.classnames, config, info)
    in_order, numbered = list(range(len(own))), all(map(str.isdecimal, own))
    synsets = all(re.fullmatch(r"n\d{8}", name) for name in own)
    like_imagenet = len(own) == _IMAGENET_CLASSES and find_modality(info.modality).may_be_imagenet
    if (synsets or numbered) and like_imagenet:
        from open_clip import IMAGENET_CLASSNAMES

        notes = ["the 1,000 numbered classes are taken to be ImageNet's."] * numbered
        return list(IMAGENET_CLASSNAMES), in_order, notes
    if synsets:
        raise UserError(
            f"the classes of {config.data} are ids such as {own[0]}. Give --classnames."
        )
    if "0" in info.unused_numbers:
        own, in_order = own[1:], [0, *in_order[:-1]]
    return (
        _as_words(own),
        in_order,
        ["the class names are numbers. --classnames gives words."] * numbered,
    )


def _as_words(names: Sequence[str]) -> list[str]:
    """Folder names, such as apple_pie."""
    return list(names) if any(" " in x for x in names) else [x.replace("_", " ") for x in names]


def _classes_from_file(
    path: str, config: TaskConfig, info: DatasetInfo
) -> tuple[list[str], list[int], list[str]]:
    names, own = read_entries(path, "the class names", config), info.classes
    labels = [name for name in own if name not in info.unused_numbers]
    if by_id := match_by_id(ClassFile.of(path, names), labels):
        classes, numbers = _as_words(by_id[0]), by_id[1]
        note = f"{path} has ids, so the label {labels[0]} is {classes[numbers[labels[0]]]!r}."
        return classes, [numbers.get(name, 0) for name in own], [note]
    places = {plain_name(name): place for place, name in enumerate(names)}
    # The same names in another order must not relabel the data.
    if len(places) == len(names) and all(plain_name(name) in places for name in labels):
        return names, [places.get(plain_name(name), 0) for name in own], []
    numbered = all(map(str.isdecimal, own))
    if len(names) == len(own):
        moved = [x for at, x in enumerate(own) if places.get(plain_name(x), at) != at]
        if not numbered and len(moved) > len(own) / 2:
            raise UserError(
                f"{path} has {moved[0]!r} and others in another order than the "
                f"data's labels, which begin {', '.join(own[:5])}. Use that order."
            )
        doubts = doubts_about_zero(labels, path, names) if info.unused_numbers else []
        return names, list(range(len(own))), doubts
    if numbered and count_from_one(labels, len(names)):
        note = f"the labels count from 1, which is {names[0]!r}."
        return names, [max(0, int(name) - 1) for name in own], [note]
    if numbered and max(map(int, own)) < len(names):
        notes = [f"{path} has {len(names)} names for {len(labels)} labels."]
        return names, [int(name) for name in own], notes + doubts_about_zero(labels, path, names)
    raise UserError(
        f"{path} has {len(names)} names, but {config.data} has {len(labels)} classes "
        f"({', '.join(labels[:5])}{', ...' * (len(labels) > 5)}). Write one name a line, in that "
        "order and with no header, or begin each line with its label and a tab."
    )


def _choose_templates(config: TaskConfig, info: DatasetInfo) -> list[str]:
    templates = (
        read_entries(config.templates, "the templates", config)
        if config.templates
        else info.templates
    )
    for template in templates:
        if not PLACEHOLDER.search(template):
            raise UserError(
                f"the template {template[:100]!r} of {config.templates or config.data} has no "
                "place for the class. Write {c} where its name goes."
            )
    if templates or not find_modality(info.modality).is_photographic:
        return list(templates) or ["{c}"]
    from open_clip import OPENAI_IMAGENET_TEMPLATES

    return [template("{c}") for template in OPENAI_IMAGENET_TEMPLATES]
