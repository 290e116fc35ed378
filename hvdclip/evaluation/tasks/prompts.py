"""The class names and templates of a zero-shot classifier."""

from __future__ import annotations

import re
from dataclasses import dataclass

from hvdclip.config.evaluation import TaskConfig
from hvdclip.data.dataset import DatasetInfo
from hvdclip.data.modalities.registry import find_modality
from hvdclip.errors import UserError
from hvdclip.textfiles import read_lines

_PLACEHOLDER = re.compile(r"\{c?\}")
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
        halves = [_PLACEHOLDER.split(template) for template in self.templates]
        return [name.join(parts) for name in self.classes for parts in halves]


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


def _choose_classes(
    config: TaskConfig, info: DatasetInfo
) -> tuple[list[str], list[int], list[str]]:
    own, in_order = list(info.classes), list(range(len(info.classes)))
    numbered = all(map(str.isdecimal, own))
    if config.classnames:
        names = read_lines(config.classnames, "the class names")
        places = {_plain(name): place for place, name in enumerate(names)}
        # The same names in another order must not relabel the data.
        if len(places) == len(names) and all(_plain(name) in places for name in own):
            return names, [places[_plain(name)] for name in own], []
        if len(names) == len(own):
            moved = [x for at, x in enumerate(own) if places.get(_plain(x), at) != at]
            if not numbered and len(moved) > len(own) / 2:
                raise UserError(
                    f"{config.classnames} has {moved[0]!r} and others in another order than the "
                    f"data's labels, which begin {', '.join(own[:5])}. Use that order."
                )
            return names, in_order, []
        if numbered and max(map(int, own)) < len(names):
            notes = [f"{config.classnames} has {len(names)} names for {len(own)} labels."]
            return names, [int(name) for name in own], notes
        raise UserError(
            f"{config.classnames} has {len(names)} names, but {config.data} has {len(own)} classes "
            f"({', '.join(own[:5])}{', ...' * (len(own) > 5)}). Write one name a line, in that "
            "order and with no header."
        )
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
    if not any(" " in name for name in own):  # Folder names, such as apple_pie.
        own = [name.replace("_", " ") for name in own]
    return own, in_order, ["the class names are numbers. --classnames gives words."] * numbered


def _plain(name: str) -> str:
    return name.replace("_", " ").casefold()


def _choose_templates(config: TaskConfig, info: DatasetInfo) -> list[str]:
    templates = (
        read_lines(config.templates, "the templates") if config.templates else info.templates
    )
    for template in templates:
        if not _PLACEHOLDER.search(template):
            raise UserError(
                f"the template {template[:100]!r} of {config.templates or config.data} has no "
                "place for the class. Write {c} where its name goes."
            )
    if templates or not find_modality(info.modality).is_photographic:
        return list(templates) or ["{c}"]
    from open_clip import OPENAI_IMAGENET_TEMPLATES

    return [template("{c}") for template in OPENAI_IMAGENET_TEMPLATES]
