"""Loaders for users' own datasets."""

from __future__ import annotations

import contextlib

from hvdclip.assembly.objects import CustomObjects
from hvdclip.assembly.setup import refuse_flags
from hvdclip.config.named_values import by_name, spelled
from hvdclip.config.training import TrainConfig
from hvdclip.data.custom.dataset import CustomDataset
from hvdclip.data.custom.loader import CustomLoader, Load
from hvdclip.training.prefetcher import TrainData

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


def start_loader(
    dataset: CustomDataset, load: Load, workers: int, cleanup: contextlib.ExitStack
) -> CustomLoader:
    return cleanup.enter_context(contextlib.closing(CustomLoader(dataset, load, workers=workers)))


def start_training_loader(
    dataset: CustomDataset, load: Load, config: TrainConfig, cleanup: contextlib.ExitStack
) -> tuple[TrainData, dict[str, str]]:
    """With the digests of some items, for the run's identity."""
    kept = ["train_data", "train_num_samples", "shuffle_block", "aug_cfg"]
    refuse_flags(config.data, but=kept, because=_OWN_DATASET)
    loader = start_loader(dataset, load, config.reading.workers, cleanup)
    return TrainData(dataset, loader, loader.batches_ahead), loader.digest_items()
