"""Lets a run train on class folders and label tables, through `--templates`."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from hvdclip.config.evaluation import TaskConfig
from hvdclip.config.validation import ValidationConfig
from hvdclip.config.training import TrainConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.mixture import Mixture
from hvdclip.errors import UserError
from hvdclip.evaluation.tasks.prompts import caption_labels
from hvdclip.evaluation.validation import uses_prompts
from hvdclip.training.validator import Evaluator

log = logging.getLogger(__name__)


def caption_training_data(config: TrainConfig, dataset: Dataset) -> Dataset:
    """The same object, unless some part of it has labels and no captions."""
    prompts = TaskConfig(
        reading=config.reading,
        data=config.data.train_data,
        classnames=config.validation.classnames,
        templates=config.validation.templates,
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


def warn_of_unused_prompts(config: ValidationConfig, evaluators: Sequence[Evaluator]) -> None:
    """For a run whose training data does not use them."""
    if any(map(uses_prompts, evaluators)):
        return
    for flag, given in [("--templates", config.templates), ("--classnames", config.classnames)]:
        if given:
            log.warning(
                "%s does nothing, since the training data has its own captions and there is no "
                "zero-shot evaluation. Leave it out, or add --zeroshot-data.",
                flag,
            )
