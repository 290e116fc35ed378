"""Opens any dataset as a `Dataset`. Each worker calls these on its own, in any order."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import posixpath
from collections.abc import Sequence
from typing import cast

from hvdclip.config.data import ReadConfig, TrainDataConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.formats.coco import AnnotationScanner, is_annotation_file, vqa_partner
from hvdclip.data.formats.companions import find_companions
from hvdclip.data.formats.finding import absolute, find_files, is_shard
from hvdclip.data.formats.folders import FolderDataset
from hvdclip.data.formats.shards import ShardDataset
from hvdclip.data.formats.tables.columns import ColumnNames
from hvdclip.data.formats.tables.dataset import TableDataset
from hvdclip.data.formats.tables.files import TableScanner
from hvdclip.data.index.spot_checks import spread
from hvdclip.data.io.retries import NoSuchData, readable
from hvdclip.data.io.schemes import storage_for
from hvdclip.data.io.storage import File, Storage
from hvdclip.data.mixture import Mixture
from hvdclip.data.modalities.registry import NOUNS, modality_of
from hvdclip.data.sample import BadSample, Modality, OtherModality
from hvdclip.errors import UserError

log = logging.getLogger(__name__)


def open_dataset(
    spec: str,
    config: ReadConfig,
    *,
    split: str | None = None,
    modality: Modality | None = None,
    others: Sequence[Modality] = (),
) -> Dataset:
    """`spec` is a path, a URL, a brace list or a glob, or several of those joined by `::`.

    `split` (train, val or test) matters only in a folder that has splits. `modality` is what the
    model reads: it decides where the data holds several, and data without it is refused,
    unless it is of one of the `others`.
    """
    parts = _open_readable(spec, config, split, modality, others)
    return parts[0] if len(parts) == 1 else Mixture(parts)


def open_training_dataset(
    data: TrainDataConfig,
    config: ReadConfig,
    modality: Modality | None = None,
    others: Sequence[Modality] = (),
) -> Dataset:
    """The training split, with the mixing weights and the shuffle's block for the `Sampler`."""
    factors = _factors(data.train_data_upsampling_factors, len(data.train_data.split("::")))
    parts = _open_readable(data.train_data, config, "train", modality, others)
    for part in parts:
        if part.info.has_texts:  # Pairs train on their captions, so a missing label is no defect.
            part.info = dataclasses.replace(part.info, classes=(), multi_label=False)
    return Mixture(parts, factors, data.shuffle_block)


def _factors(text: str | None, datasets: int) -> list[float] | None:
    if text is None:
        return None
    try:
        factors = [float(word) for word in text.split("::")]
    except ValueError:
        factors = []
    if len(factors) != datasets or not any(factors) or not all(0 <= x <= 1e6 for x in factors):
        raise UserError(
            f"--train-data-upsampling-factors is {text!r}, but needs {datasets} number(s) from 0 to "
            "a million joined by ::, one for each part of --train-data and not all 0."
        )
    return factors


def _open_readable(
    spec: str,
    config: ReadConfig,
    split: str | None,
    modality: Modality | None,
    others: Sequence[Modality],
) -> list[Dataset]:
    if asked := cast("Modality | None", config.modality):
        if modality is not None and asked not in (modality, *others):
            raise UserError(f"--modality is {asked}, but {NOUNS[modality]}s are needed. Drop it.")
        return _open_parts(spec, config, split, asked)
    try:
        return _open_parts(spec, config, split, modality)
    except OtherModality as refusal:
        if not others:
            raise
        try:
            parts = _open_parts(spec, config, split, None)
        except UserError as error:
            raise UserError(f"{error} Or, if it should list files: {refusal}") from None
        if parts[0].info.modality not in others:
            raise
        if parts[0].info.modality == "text" and not _holds_prose(parts[0]):
            raise UserError(f"{refusal} If it holds texts, pass --modality text.") from None
    return parts


def _holds_prose(dataset: Dataset) -> bool:
    """A column of images' ids must not be classified as if it held sentences."""
    for index in spread(len(dataset)):
        with contextlib.suppress(BadSample):
            text = str(dataset.read(index).content)
            if " " in text or not text.isascii():
                return True
    return False


def _open_parts(
    spec: str, config: ReadConfig, split: str | None, modality: Modality | None
) -> list[Dataset]:
    parts = []
    for text in str(spec).split("::"):
        if not (text := text.strip()):
            raise UserError(f"the data {spec!r} has an empty part. Give a path, or A::B.")
        if text.startswith("pipe:"):
            raise UserError(f"{text} is a command. Give the shards' own s3:// or https:// address.")
        with readable(text):
            dataset = _open_one(absolute(text), config, split, modality)
        for warning in dataset.info.warnings:
            log.warning("%s", warning)
        if not len(dataset):
            raise NoSuchData(
                f"{text} holds no samples. Give a table with a header and rows, tar shards, or a "
                "folder of images, audio or videos."
            )
        if modality not in (None, dataset.info.modality):
            assert modality is not None
            raise OtherModality(
                f"{text} holds {NOUNS[dataset.info.modality]}s, but {NOUNS[modality]}s are needed. "
                "Check that the data fits the model and the other datasets."
            )
        modality = dataset.info.modality
        parts.append(dataset)
    return parts


def _open_one(
    spec: str, config: ReadConfig, split: str | None, modality: Modality | None
) -> Dataset:
    storage = storage_for(spec, config.remote_timeout)
    files = find_files(storage, spec, split, config.dataset_type)
    first = files[0]
    if any(file.is_folder != first.is_folder for file in files):
        raise UserError(f"{spec} names both files and folders. Join different datasets with ::.")
    if first.is_folder:
        folders = [
            FolderDataset(storage, x.path, find_companions(storage, x.path), config, modality)
            for x in files
        ]
        filled = [folder for folder in folders if len(folder)] or folders
        return filled[0] if len(filled) == 1 else Mixture(filled)
    companions = find_companions(storage, posixpath.dirname(first.path))
    if _are_shards(storage, first, config.dataset_type):
        return ShardDataset(storage, files, companions, config, modality)
    if modality_of(first.path):
        raise UserError(f"{first.path} is a single sample. Give its folder, or a table of files.")
    if first.path.lower().endswith(".json") and is_annotation_file(storage, first):
        annotations = AnnotationScanner(
            storage, vqa_partner(storage, first) if len(files) == 1 else None
        )
        return TableDataset(files, annotations, companions, config, modality)
    names = ColumnNames(
        file=config.csv_img_key,
        caption=config.csv_caption_key,
        label=config.csv_label_key,
        label_separator=config.label_separator,
        modality=modality,
    )
    scanner = TableScanner(storage, names, config.csv_separator)
    return TableDataset(files, scanner, companions, config, modality)


def _are_shards(storage: Storage, first: File, dataset_type: str) -> bool:
    if dataset_type != "auto":
        return dataset_type == "webdataset"
    return is_shard(first.path) or (
        first.size > 512 and storage.read_range(first, 257, 5) == b"ustar"
    )
