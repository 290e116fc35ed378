"""Images and audio that a caller already holds in memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import ExifTags, Image

from hvdclip.data.modalities.image import as_seen
from hvdclip.data.sample import BadSample

_MOST_CHANNELS = 8


def as_image(given: Any) -> Image.Image:
    """What `decode_image` would make of it as a file."""
    if isinstance(given, Image.Image):
        given.load()  # Pillow turns a TIFF as it loads it.
        return as_seen(given, given.getexif().get(ExifTags.Base.Orientation, 1))
    array = np.asarray(given)
    if array.ndim == 3 and array.shape[2] > 4 >= array.shape[0]:
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or array.shape[2:] > (4,) or not array.size:
        raise BadSample(f"its shape is {array.shape}. Give [h, w] or [h, w, 1 to 4 channels].")
    white = 1 if array.dtype.kind in "fb" else 65535 if array.dtype == np.uint16 else 255
    if array.dtype.kind not in "fbiu" or not 0 <= array.min() <= array.max() <= white:
        raise BadSample(
            "its values are out of range. Give integers up to 255 or floats from 0 to 1, and do "
            "not normalise them."
        )
    pixels = np.round(array * (255 / white)).astype(np.uint8)
    return as_seen(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels), 1)


def as_waveform(given: Any) -> np.ndarray:
    """Floats of [frames] or [frames, channels]. Integers count from their type's full scale."""
    array = np.asarray(given)
    if array.ndim == 2 and array.shape[0] < array.shape[1]:
        array = array.T
    if array.ndim not in (1, 2) or array.shape[1:] > (_MOST_CHANNELS,) or not array.size:
        raise BadSample(
            f"its shape is {np.shape(given)}. Give one clip as [frames] or [frames, channels], "
            "and several as a list of arrays."
        )
    if array.dtype in (np.int16, np.int32):
        return array / -float(np.iinfo(array.dtype).min)
    if array.dtype.kind != "f":
        raise BadSample(f"its type is {array.dtype}. Give floats, int16 or int32.")
    return array
