"""Lets a run train on class folders and label tables, through `--templates`."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence

from hvdclip.assembly.shared_classnames import refuse_doubtful_sharing
from hvdclip.config.evaluation import TaskConfig
from hvdclip.config.named_values import UNNAMED, by_name, value_for
from hvdclip.config.training import TrainConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.mixture import Mixture
from hvdclip.errors import UserError
from hvdclip.evaluation.tasks.prompts import caption_labels
from hvdclip.evaluation.validation import LabelledSet, labelled_sets
from hvdclip.training.validator import Evaluator

log = logging.getLogger(__name__)


def caption_training_data(config: TrainConfig, dataset: Dataset) -> Dataset:
    """The same object, unless some part of it has labels and no captions."""
    prompts = TaskConfig(
        reading=config.reading,
        data=config.data.train_data,
        classnames=value_for(UNNAMED, config.validation.classnames),
        templates=value_for(UNNAMED, config.validation.templates),
    )

    def caption(part: Dataset) -> Dataset:
        if part.info.classes and not part.info.has_texts and not prompts.templates:
            raise UserError(
                f"the training data ({part.info.layout}) is labelled, but without captions. To "
                "make them from the class names, give --templates FILE, with lines such as: "
                "a photo of a {c}."
            )
        return caption_labels(prompts, part)

    return dataset.map_parts(caption) if isinstance(dataset, Mixture) else dataset


def check_prompt_files(
    config: TrainConfig, uncaptioned: Dataset, evaluators: Sequence[Evaluator]
) -> None:
    """`uncaptioned` is the training data as it was opened."""
    sets = _labelled_parts(config, uncaptioned) + labelled_sets(evaluators)
    refuse_doubtful_sharing(config, sets)
    _warn_of_unused("--templates", by_name(config.validation.templates), sets)
    _warn_of_unused("--classnames", by_name(config.validation.classnames), sets)


def _labelled_parts(config: TrainConfig, dataset: Dataset) -> list[LabelledSet]:
    if not isinstance(dataset, Mixture):
        return []
    return [
        LabelledSet.of(UNNAMED, spec.strip(), part.info)
        for spec, part in zip(config.data.train_data.split("::"), dataset.parts, strict=True)
        if part.info.classes and not part.info.has_texts
    ]


def _warn_of_unused(flag: str, files: Mapping[str, str], sets: Sequence[LabelledSet]) -> None:
    used = {x.name if x.name in files else UNNAMED for x in sets}
    for name in (x for x in files if x not in used):
        if name:
            unused = f"{flag} {name}={files[name]}"
            reason = "that set has its own captions or is not evaluated. Leave it out."
        elif sets:
            unused = f"{flag} {files[name]}"
            reason = "each labelled set has a file of its own. Leave it out."
        else:
            unused = flag
            reason = (
                "the training data has its own captions and there is no zero-shot evaluation. "
                "Leave it out, or add --zeroshot-data."
            )
        log.warning("%s does nothing, since %s", unused, reason)
