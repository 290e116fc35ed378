"""A contact sheet of what the model would be shown."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from hvdclip.data.dataset import Dataset
from hvdclip.data.index.spot_checks import spread
from hvdclip.data.loader import Loader
from hvdclip.data.modalities.image import ImageTransform
from hvdclip.data.modalities.registry import find_modality
from hvdclip.data.sample import Sample
from hvdclip.errors import UserError

_COLUMNS = 6
_SAMPLES = 36
_MOST_CHOSEN = 240
_GAP = 8
_MIN_WIDTH = 160
_FONT_SIZE = 12
_CAPTION_LINES = 3


def draw_preview(
    dataset: Dataset, frame: ImageTransform, path: str, chosen: Sequence[tuple[int, str]] = ()
) -> None:
    """Samples from all over the data, after augmentation, as their modality draws them.

    Or else those `chosen` by their ids, without augmentation, and each above its given text.
    """
    transform, draw = find_modality(dataset.info.modality).preview(frame)
    with Loader(dataset, transform, workers=0) as loader:
        if chosen := chosen[:_MOST_CHOSEN]:
            rows = loader.submit([id_ for id_, _ in chosen]).result()
        else:
            rows = loader.submit(spread(len(dataset), _SAMPLES), seed=0, epoch=0).result()
    loaded = set(rows.ids)
    texts = [text for id_, text in chosen if id_ in loaded]
    texts = texts or [_caption(sample, dataset) for sample in rows.samples]
    side = frame.size[0]
    width, height = max(side, _MIN_WIDTH) + _GAP, side + _CAPTION_LINES * (_FONT_SIZE + 4) + _GAP
    lines = max(1, -(-len(rows.ids) // _COLUMNS))
    sheet = Image.new("RGB", (_COLUMNS * width + _GAP, lines * height + _GAP), "lightgrey")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(_FONT_SIZE)
    for number, (shown, text) in enumerate(zip(rows.inputs, texts, strict=True)):
        left, top = _GAP + number % _COLUMNS * width, _GAP + number // _COLUMNS * height
        sheet.paste(draw(shown, side), (left, top))
        words = textwrap.wrap(text, width // 7, max_lines=_CAPTION_LINES)
        pen.multiline_text((left, top + side), "\n".join(words), "black", font)
    try:
        sheet.save(path, "PNG")
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror}. Choose another --preview."
        ) from None


def _caption(sample: Sample, dataset: Dataset) -> str:
    classes = ", ".join(dataset.info.classes[label] for label in sample.labels)
    return " ".join(sample.texts) or sample.question or classes or sample.key
