"""A contact sheet of what the model would be shown."""

from __future__ import annotations

import textwrap

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from hvdclip.data.batch import Transform
from hvdclip.data.dataset import Dataset
from hvdclip.data.index.spot_checks import spread
from hvdclip.data.loader import Loader
from hvdclip.data.modalities.audio import AudioTransform
from hvdclip.data.modalities.image import ImageTransform
from hvdclip.data.modalities.video import VideoTransform
from hvdclip.data.sample import Sample
from hvdclip.errors import UserError

_COLUMNS = 6
_SAMPLES = 36
_GAP = 8
_MIN_WIDTH = 160
_FONT_SIZE = 12
_CAPTION_LINES = 3
_AUDIO = AudioTransform(16_000, 10)


def draw_preview(dataset: Dataset, frame: ImageTransform, path: str) -> None:
    """Images after augmentation, four frames of a video, or the waveform of an audio clip."""
    transforms: dict[str, Transform] = {
        "image": frame,
        "audio": _AUDIO,
        "video": VideoTransform(frame, 4),
    }
    if dataset.info.modality not in transforms:
        raise UserError("--preview draws images, audio and videos, not texts. Drop the flag.")
    with Loader(dataset, transforms[dataset.info.modality], workers=0) as loader:
        rows = loader.submit(spread(len(dataset), _SAMPLES), seed=0, epoch=0).result()
    side = frame.size[0]
    width, height = max(side, _MIN_WIDTH) + _GAP, side + _CAPTION_LINES * (_FONT_SIZE + 4) + _GAP
    lines = max(1, -(-len(rows.ids) // _COLUMNS))
    sheet = Image.new("RGB", (_COLUMNS * width + _GAP, lines * height + _GAP), "lightgrey")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(_FONT_SIZE)
    for number, (shown, sample) in enumerate(zip(rows.inputs, rows.samples, strict=True)):
        left, top = _GAP + number % _COLUMNS * width, _GAP + number // _COLUMNS * height
        sheet.paste(_tile(shown, side), (left, top))
        words = textwrap.wrap(_caption(sample, dataset), width // 7, max_lines=_CAPTION_LINES)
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


def _tile(shown: np.ndarray, side: int) -> Image.Image:
    if shown.ndim == 1:
        peaks = np.array([np.abs(part).max() for part in np.array_split(shown, side)])
        levels = np.abs(np.linspace(-1, 1, side))[:, None] * max(peaks.max(), 1e-9)
        return Image.fromarray(np.where(levels <= peaks, 0, 255).astype(np.uint8))
    if shown.ndim == 5:
        shown = np.vstack([np.hstack(pair) for pair in shown.reshape(2, 2, side, side, 3)])
    return Image.fromarray(shown).resize((side, side))
