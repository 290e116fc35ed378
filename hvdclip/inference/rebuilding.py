"""Builds the model that made some features again, and refuses any other."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path

from hvdclip.config.data import ReadConfig
from hvdclip.config.inference import RecordedModel
from hvdclip.config.model import EncoderConfig
from hvdclip.errors import UserError
from hvdclip.evaluation.features.cache import model_digest
from hvdclip.evaluation.features.encoder import Encoder
from hvdclip.evaluation.features.fingerprint import parameter_digest, trial_features, trials_differ
from hvdclip.evaluation.features.provenance import Provenance
from hvdclip.models.inference import FirstTower
from hvdclip.models.loading import explaining, read_weights
from hvdclip.models.steps import has_checkpoints
from hvdclip.training.file_counts import FileCounts

log = logging.getLogger(__name__)


def rebuild(
    made: Provenance,
    origin: Path,
    given: RecordedModel,
    settings: EncoderConfig,
    *,
    loaders: int | None = 0,
    file_counts: FileCounts | None = None,
) -> Encoder:
    """`origin` is the file that holds `made`."""
    config = made.model_config(given.model, given.options)
    try:
        choice = made.weight_choice(given.model)
        encoder = Encoder.build(config, settings, loaders, file_counts, choice=choice)
    except UserError as error:
        if given.model:
            raise
        raise UserError(
            f"{origin} was made with {made.model}, which cannot be loaded. If it has been moved, "
            f"give its place as --model. The cause is: {error}"
        ) from None
    if made.parameters and made.parameters != parameter_digest(encoder.model.network):
        raise UserError(
            f"{config.model} does not have the weights that {origin} was made with, those of "
            f"{made.model} at that time. Give them as --model, or make {origin} again."
        )
    if made.trial and trials_differ(made.trial, trial_features(encoder.model.a, encoder.compute)):
        raise UserError(
            f"{config.model} has the weights that {origin} was made with, but gives other "
            "features, so its preprocessing, its configuration or a library has changed. Give the "
            f"model as it was as --model, or make {origin} again."
        )
    if not made.parameters and has_checkpoints(config.model):
        log.warning(
            "%s does not record its checkpoint, so the last one of %s is used, step %s. If the run "
            "has gone on since, the answers are wrong: give the checkpoint of then as --model.",
            *(origin, config.model, encoder.describe().get("step")),
        )
    return encoder


def with_tower(encoder: Encoder, file: Path) -> Encoder:
    """With the weights that a probe has fine-tuned."""
    with explaining(f"cannot load {file}"):
        encoder.model.network.load_state_dict(read_weights(file))
    return replace(encoder, weights=model_digest(encoder.model))


def reading_as_then(made: Provenance, reading: ReadConfig) -> ReadConfig:
    """A video's features depend on its frames and views."""
    return replace(reading, frames=made.frames or reading.frames, views=made.views or reading.views)


def first_tower(encoder: Encoder, made: Provenance) -> FirstTower:
    modality = made.modality or encoder.model.a.modality
    reader = encoder.reading(modality, reading_as_then(made, ReadConfig())).model
    projected = made.features == "projected"
    return FirstTower(reader, encoder.compute, encoder.batch_size, projected=projected)
