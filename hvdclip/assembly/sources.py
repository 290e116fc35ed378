"""Gives each dataset of `--train-data A::B` its own loss and prompts."""

from __future__ import annotations

import logging
from dataclasses import replace

from hvdclip.config.loss import LossConfig
from hvdclip.config.sources import split_by_source
from hvdclip.config.training import TrainConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.mixture import Mixture
from hvdclip.errors import UserError
from hvdclip.losses.registry import configured_loss
from hvdclip.losses.sources import source_configs
from hvdclip.models.base import TwoTowerModel
from hvdclip.models.modalities import reader_of
from hvdclip.training.objectives.checks import ids_taken
from hvdclip.training.objectives.choice import build_objective
from hvdclip.training.objectives.pairs import PairObjective

log = logging.getLogger(__name__)


def has_settings_by_source(config: TrainConfig) -> bool:
    """It refuses those that do not fit the data."""
    flags = {
        "--source-losses": config.loss.source_losses,
        "--source-query-prompts": config.data.source_query_prompts,
        "--source-document-prompts": config.data.source_document_prompts,
    }
    given = {flag: split_by_source(text) for flag, text in flags.items() if text is not None}
    sources = len(config.data.train_data.split("::"))
    for flag, values in given.items():
        if len(values) != sources:
            raise UserError(
                f"{flag} has {len(values)} value(s), but --train-data has {sources} dataset(s). "
                "Give one for each, joined by ::."
            )
        if not config.data.single_source_batches:
            raise UserError(f"{flag} needs batches from one dataset. Add --single-source-batches.")
    return bool(given)


def build_objectives(
    config: TrainConfig, model: TwoTowerModel, dataset: Dataset
) -> tuple[list[PairObjective], PairObjective]:
    """One for each source, or one for all of them, and the one for validation data."""
    modality, reading = dataset.info.modality, replace(config.reading, views=1)
    reader = reader_of(model, modality, reading)
    if not has_settings_by_source(config) or not isinstance(dataset, Mixture):
        objective = build_objective(config.loss, reader, dataset)
        return [objective], objective
    losses, objectives = _losses(config.loss, model, dataset), []
    queries, documents = (
        [None] * len(losses) if text is None else split_by_source(text)
        for text in (config.data.source_query_prompts, config.data.source_document_prompts)
    )
    for number, spec in enumerate(config.data.train_data.split("::")):
        loss, prompts = losses[number], (queries[number], documents[number])
        prompted = model if prompts == (None, None) else model.with_prompts(*prompts)
        own = build_objective(loss, reader_of(prompted, modality, reading), dataset.parts[number])
        objectives.append(own)
        log.info("%s trains with %s.", spec.strip(), _describe(own.loss_name, loss, *prompts))
    return objectives, build_objective(losses[0], reader, dataset.parts[0])


def _losses(config: LossConfig, model: TwoTowerModel, dataset: Mixture) -> list[LossConfig]:
    """A flag holds for the sources that can use it. If none can, all keep it, and refuse it."""
    configs = source_configs(config) if config.source_losses else [config] * len(dataset.parts)
    takes = [configured_loss(x, model.default_loss).takes for x in configs]
    can_mask = [bool(ids_taken(x)) for x in takes]
    has_negatives = [part.info.has_negatives for part in dataset.parts]
    for number, own in enumerate(configs):
        if any(can_mask) and not can_mask[number]:
            own = replace(own, mask_duplicates=False)
        if own.hard_negatives and any(has_negatives) and not has_negatives[number]:
            own = replace(own, hard_negatives=None)
        configs[number] = own
    return configs


def _describe(name: str, loss: LossConfig, query: str | None, document: str | None) -> str:
    options = [f"{key}={x}" for key, x in loss.options().items()]
    prompts = {"query": query, "document": document}
    said = [f"the {role} prompt {x!r}" for role, x in prompts.items() if x is not None]
    return ", ".join([f"the loss {name}", *options, *said])
