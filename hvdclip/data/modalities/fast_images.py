"""Decodes and scales a training image without Pillow's copies, and with vector instructions."""

from __future__ import annotations

import re

import numpy as np
import simplejpeg

from hvdclip.data.modalities.image_augmentation import Box

FAST_FILTERS = ("bicubic", "bilinear")

# A JFIF header and then at once the tables, as img2dataset writes them.
_BARE_START = re.compile(rb"\xff\xd8\xff\xe0\x00\x10JFIF\x00.{9}\xff\xdb", re.DOTALL)
_START_OF_SCAN, _USUAL_HEADER_BYTES = b"\xff\xda", 1024


def bare_jpeg_size(content: bytes) -> tuple[int, int] | None:
    """The width and height of a colour JPEG without metadata, whose header Pillow need not read."""
    scan = content.rfind(_START_OF_SCAN, 0, _USUAL_HEADER_BYTES)
    if not _BARE_START.match(content) or content.find(b"Exif\0\0", 0, scan) >= 0:
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(content, strict=True)
    except (ValueError, KeyError):
        return None
    return (width, height) if colours == "YCbCr" else None


def decode_jpeg(content: bytes, width: int, height: int) -> np.ndarray | None:
    """What Pillow loads of a colour JPEG at this size, full or drafted, as uint8 [h, w, 3].

    None for a file with any flaw, so that Pillow alone decides what is damaged.
    """
    try:
        pixels = simplejpeg.decode_jpeg(content, min_height=height, min_width=width, strict=True)
    except ValueError:
        return None
    return pixels if pixels.shape == (height, width, 3) else None


def is_whole(box: Box) -> bool:
    """Whether it ends between pixels. In a reduced JPEG it often does not."""
    return all(edge == int(edge) for edge in box)


def resize_crop(pixels: np.ndarray, box: Box, size: tuple[int, int], mode: str) -> np.ndarray:
    """Antialiased, in integer arithmetic that gives the same bytes on any processor. The box
    `is_whole`, and `size` is the height and the width."""
    import torch

    left, top, right, bottom = map(int, box)
    crop = pixels[top:bottom, left:right]
    # The fast kernel takes channels-last memory without gaps.
    dense = np.ascontiguousarray(crop).reshape(1, *crop.shape)
    batch = torch.from_numpy(dense.transpose(0, 3, 1, 2))
    scaled = torch.nn.functional.interpolate(batch, size, mode=mode, antialias=True)
    return scaled.numpy()[0].transpose(1, 2, 0)
