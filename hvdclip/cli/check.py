"""Decode a dataset as training would, and report its contents and every bad sample.

Exit code 0 means that training could go ahead.

Examples:
  hvdclip check 'shards/{00000..00099}.tar' --workers 8 --preview sheet.png
  hvdclip check pairs.csv --model logs/vit-b --preview doubtful.png
"""

from __future__ import annotations

import contextlib
import json
import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hvdclip.cli.arguments import parse
from hvdclip.config.check import CheckConfig
from hvdclip.errors import UserError

if TYPE_CHECKING:
    from hvdclip.evaluation.features.encoder import Encoder

FORMAT_VERSION = 1
_SHOWN_BAD = 50
_SHOWN_CLASSES = 10

log = logging.getLogger(__name__)


def main(words: Sequence[str]) -> int:
    config = parse("check", __doc__, CheckConfig, words)
    found, reading = _examine(config)
    if config.json:
        print(json.dumps({"format_version": FORMAT_VERSION} | found, indent=2))
    else:
        print("\n".join(map(_printable, _describe(found, reading))))
    bad, checked = len(found["bad"]), found["checked"]
    if bad > config.read.max_bad_fraction * checked or bad == checked:
        raise UserError(
            f"{bad:,} of {checked:,} samples are bad, and --max-bad-fraction is "
            f"{config.read.max_bad_fraction:g}. Mend or remove them, or raise it."
        )
    return 0


def _examine(config: CheckConfig) -> tuple[dict[str, Any], list[tuple[str, str]]]:
    """The findings, and the lines that say how the data was read."""
    from hvdclip.data.check.preview import draw_preview
    from hvdclip.data.check.summary import summarize
    from hvdclip.data.description import describe, printable
    from hvdclip.data.loader_count import count_loaders
    from hvdclip.data.modalities.image import ImageTransform
    from hvdclip.data.modalities.image_augmentation import Augmentation
    from hvdclip.data.opening import open_dataset

    side = config.image_size
    frame = ImageTransform((side, side), augmentation=Augmentation.parse(config.aug_cfg))
    encoder, wanted = _build_encoder(config) if config.model else (None, {})
    dataset = open_dataset(config.data, config.read, split=config.split, quiet=True, **wanted)
    info = dataset.info
    for warning in info.warnings:
        log.warning("%s", printable(warning))
    if config.split is None and "split" in info.columns:
        with contextlib.suppress(UserError):  # The index of the rows that training will read.
            open_dataset(config.data, config.read, split="train", quiet=True, **wanted)
    if not (info.has_texts or info.classes or info.has_questions):
        raise UserError(
            f"{config.data} has no captions and no labels; it was read as: {info.layout}. "
            "Only `embed` and `predict` can use it. Add a caption or label column, a .txt beside "
            "each file, or a folder for each class. If it has such a column, name it with "
            "--columns."
        )
    if config.preview:
        draw_preview(dataset, frame, config.preview)
    workers = count_loaders(config.read.workers, model_on_cpu=False)
    found = summarize(dataset, workers=workers, limit=config.limit)
    if encoder and found["samples"]:
        from hvdclip.inference.mismatches import least_believed

        reader = encoder.reading(info.modality, replace(config.read, max_bad_fraction=1))
        found["least_believed"] = lowest = least_believed(config, reader, dataset)
        if config.preview:
            shown = [(x["id"], f"{x['score']:.3f} {_judged(x)}") for x in lowest]
            draw_preview(dataset, frame, config.preview, shown)
    reading = list(describe(dataset))
    return found | {"remarks": dict(info.remarks)}, reading


def _build_encoder(config: CheckConfig) -> tuple[Encoder, dict[str, Any]]:
    """With the arguments of `open_dataset` that say what it can read."""
    from hvdclip.evaluation.features.encoder import Encoder
    from hvdclip.models.modalities import other_modalities

    model = config.options.of(str(config.model))
    encoder = Encoder.build(model, config.encoder, config.read.workers)
    encoder.model.require_text_tower()
    others = other_modalities(encoder.model, texts=True)
    return encoder, {"modality": encoder.model.a.modality, "others": others}


def _judged(entry: dict[str, Any]) -> str:
    return entry.get("caption") or f"{entry['label']} (else {entry['rival']})"


def _describe(found: dict[str, Any], reading: list[tuple[str, str]]) -> Iterator[str]:
    from hvdclip.data.modalities.registry import find_modality

    plural, bad, twice = find_modality(found["modality"]).plural, found["bad"], found["duplicates"]
    part = f" among {found['checked']:,} checked" if found["checked"] < found["total"] else ""
    lines = [
        ("detected", found["layout"]),
        *reading,
        ("samples", f"{found['total']:,}: {found['samples']:,} usable, {len(bad):,} bad{part}"),
    ]
    for name, size in found["sizes"].items():
        span = f"{size['min']:,} to {size['max']:,}, median {size['median']:,}"
        lines.append(
            (name.replace("_", " "), span if size["min"] < size["max"] else f"{size['min']:,}")
        )
    if classes := found["classes"]:
        shown = ", ".join(f"{x['name']} ({x['samples']:,})" for x in classes[:_SHOWN_CLASSES])
        lines.append(
            ("classes", f"{len(classes):,}: {shown}{', ...' * (len(classes) > _SHOWN_CLASSES)}")
        )
    if found["scores"]:
        lines.append(("scores", "{:g} to {:g}".format(*found["scores"])))
    counts = (
        f"{twice['contents']:,} {plural}, {twice['captions']:,} captions, {twice['pairs']:,} pairs"
    )
    lines.append(("duplicates", counts))
    lines += [("", f"{again} repeats {first}") for first, again in twice["examples"][:3]]
    yield from (f"{name:<22}{text}" for name, text in lines)
    yield from (f"bad: {x['file']}, {x['row']}: {x['reason']}" for x in bad[:_SHOWN_BAD])
    if len(bad) > _SHOWN_BAD:
        yield f"... and {len(bad) - _SHOWN_BAD:,} more bad samples, which --json lists."
    if lowest := found.get("least_believed"):
        by = "cosine" if "caption" in lowest[0] else "margin over the likeliest other class"
        yield f"The model believes these least, by their {by}:"
        yield from (f"{x['score']:7.3f}  {x['file']}: {_judged(x)[:200]}" for x in lowest)


def _printable(line: str) -> str:
    """File and class names come from the data, and must not steer the terminal."""
    from hvdclip.data.description import printable

    encoding = sys.stdout.encoding or "utf-8"
    return printable(line).encode(encoding, "backslashreplace").decode(encoding)
