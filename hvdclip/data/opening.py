"""Opens any dataset as a `Dataset`. Each worker calls these on its own, in any order."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Sequence

from hvdclip.config.data import ReadConfig, TrainDataConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.description import describe, printable
from hvdclip.data.formats.choosing import open_one
from hvdclip.data.index.spot_checks import spread
from hvdclip.data.io.retries import NoSuchData, readable
from hvdclip.data.mixture import Mixture
from hvdclip.data.modalities.registry import find_modality
from hvdclip.data.sample import BadSample, OtherModality
from hvdclip.errors import UserError

log = logging.getLogger(__name__)


def open_dataset(
    spec: str,
    config: ReadConfig,
    *,
    split: str | None = None,
    modality: str | None = None,
    others: Sequence[str] = (),
    quiet: bool = False,
) -> Dataset:
    """`spec` is a path, a URL, a brace list or a glob, or several of those joined by `::`.

    `split` (train, val or test) matters only in a folder that has splits. `modality` is what the
    model reads: it decides where the data holds several, and data without it is refused,
    unless it is of one of the `others`. Unless `quiet`, it logs how it has read the data.
    """
    parts = _open_readable(spec, config, split, modality, others)
    if not quiet:
        _log_reading(spec, parts)
    return parts[0] if len(parts) == 1 else Mixture(parts)


def open_training_dataset(
    data: TrainDataConfig,
    config: ReadConfig,
    modality: str | None = None,
    others: Sequence[str] = (),
) -> Dataset:
    """The training split, with the mixing weights and the shuffle's block for the `Sampler`."""
    factors = _factors(data.train_data_upsampling_factors, len(data.train_data.split("::")))
    parts = _open_readable(data.train_data, config, "train", modality, others)
    _log_reading(data.train_data, parts)
    for part in parts:
        refuse_labelled_pairs(part, data.train_data)
        if part.info.has_texts:  # Pairs train on their captions, so a missing label is no defect.
            part.info = dataclasses.replace(part.info, classes=(), multi_label=False)
    single = data.single_source_batches
    return Mixture(parts, factors, data.shuffle_block, single_source_batches=single)


def refuse_labelled_pairs(dataset: Dataset, spec: str) -> None:
    """A pair that is labelled `contradiction` is no match, and its label is not its anchor's."""
    info = dataset.info
    if "positive" in info.columns and "label" in info.columns and len(info.classes) > 1:
        raise UserError(
            f"{spec} gives its pairs the labels {', '.join(map(repr, info.classes[:5]))}, so not "
            "all of them may be matches. Keep only the rows that are, or write a score for each. "
            "To take every pair for a match, pass --columns label=."
        )


def _log_reading(spec: str, parts: Sequence[Dataset]) -> None:
    for text, part in zip(str(spec).split("::"), parts, strict=True):
        if log.isEnabledFor(logging.INFO):  # The example costs a read.
            lines = [f"{text.strip()}: {part.info.layout}, {len(part):,} samples"]
            lines += (f"  {heading}: {line}" for heading, line in describe(part))
            log.info("%s", "\n".join(lines))
        for warning in part.info.warnings:
            log.warning("%s", printable(warning))


def _factors(text: str | None, datasets: int) -> list[float] | None:
    if text is None:
        return None
    try:
        factors = [float(word) for word in text.split("::")]
    except ValueError:
        factors = []
    if len(factors) != datasets or not any(factors) or not all(0 <= x <= 1e6 for x in factors):
        raise UserError(
            f"--train-data-upsampling-factors is {text!r}, but needs {datasets} number(s) from 0 "
            "to a million joined by ::, one for each part of --train-data and not all 0."
        )
    return factors


def _open_readable(
    spec: str,
    config: ReadConfig,
    split: str | None,
    modality: str | None,
    others: Sequence[str],
) -> list[Dataset]:
    if config.modality:
        asked = find_modality(config.modality).name
        if modality is not None and asked not in (modality, *others):
            raise UserError(f"--modality is {asked}, but {_plural(modality)} are needed. Drop it.")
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
        if find_modality(parts[0].info.modality).is_text and not _holds_prose(parts[0]):
            raise UserError(f"{refusal} If it holds texts, pass --modality text.") from None
    return parts


def _plural(modality: str) -> str:
    return find_modality(modality).plural


def _holds_prose(dataset: Dataset) -> bool:
    """A column of images' ids must not be classified as if it held sentences."""
    for index in spread(len(dataset)):
        with contextlib.suppress(BadSample):
            text = str(dataset.read(index).content)
            if " " in text or not text.isascii():
                return True
    return False


def _open_parts(
    spec: str, config: ReadConfig, split: str | None, modality: str | None
) -> list[Dataset]:
    parts = []
    for text in str(spec).split("::"):
        if not (text := text.strip()):
            raise UserError(f"the data {spec!r} has an empty part. Give a path, or A::B.")
        if text.startswith("pipe:"):
            raise UserError(f"{text} is a command. Give the shards' own s3:// or https:// address.")
        with readable(text):
            dataset = open_one(text, config, split, modality)
        if not len(dataset):
            raise NoSuchData(
                f"{text} holds no samples. Give a table with rows, tar shards, or a folder of "
                f"images, audio or videos. {printable(' '.join(dataset.info.warnings[:3]))}".strip()
            )
        if modality not in (None, dataset.info.modality):
            assert modality is not None
            raise OtherModality(
                f"{text} holds {_plural(dataset.info.modality)}, but {_plural(modality)} are "
                "needed. Check that the data fits the model and the other datasets."
            )
        modality = dataset.info.modality
        parts.append(dataset)
    return parts
