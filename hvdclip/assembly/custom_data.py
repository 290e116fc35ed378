"""Loaders for users' own datasets."""

from __future__ import annotations

import contextlib

from hvdclip.assembly.objects import CustomObjects
from hvdclip.assembly.setup import refuse_flags
from hvdclip.config.named_values import by_name, spelled
from hvdclip.config.training import TrainConfig
from hvdclip.data.custom.dataset import CustomDataset
from hvdclip.data.custom.loader import CustomLoader, Load
from hvdclip.models.compute import Compute
from hvdclip.training.objectives.base import Objective
from hvdclip.training.train_data import TrainData

_OWN_DATASET = "a dataset of your own"


def held_out_datasets(
    config: TrainConfig, objects: CustomObjects, modality: str
) -> dict[str, CustomDataset]:
    """By the name of their set."""
    specs = by_name(config.validation.val_data)
    return {
        name: CustomDataset(items, spelled(name, specs[name]), modality)
        for name, items in objects.val_data.items()
    }


def open_loader(
    dataset: CustomDataset, load: Load, config: TrainConfig, cleanup: contextlib.ExitStack
) -> CustomLoader:
    """One process unless more are asked for: several would share the dataset's open connections."""
    workers = 1 if config.reading.workers is None else config.reading.workers
    return cleanup.enter_context(CustomLoader(dataset, load, workers=workers))


def start_training_loader(
    loader: CustomLoader, config: TrainConfig, objective: Objective, compute: Compute
) -> tuple[TrainData, dict[str, str]]:
    """With the digests of some items, for the run's identity."""
    kept = ["train_data", "train_num_samples", "shuffle_block", "aug_cfg", "image_resize"]
    refuse_flags(config.data, but=kept, because=_OWN_DATASET)
    return TrainData.start(loader.dataset, loader, objective, compute), loader.digest_items()
