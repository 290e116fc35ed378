"""Images, decoded into what a person sees, at the size that a tower reads."""

from __future__ import annotations

import contextlib
import io
from dataclasses import dataclass, field, fields, is_dataclass, replace
from random import Random
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from hvdclip.data.batch import Transform
from hvdclip.data.modalities.base import Draw, Modality
from hvdclip.data.modalities.fast_images import (
    FAST_FILTERS,
    bare_jpeg_size,
    decode_jpeg,
    is_whole,
    resize_crop,
)
from hvdclip.data.modalities.image_augmentation import Augmentation, Box
from hvdclip.data.sample import BadSample, Content, decoding
from hvdclip.errors import unknown_name

MAX_PIXELS = 150_000_000
_TOO_LARGE = f"the image has over {MAX_PIXELS:,} pixels. Scale it down."
# Pillow knows more, but some of those run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_FILTERS = {
    "bicubic": Image.Resampling.BICUBIC,
    "bilinear": Image.Resampling.BILINEAR,
    "nearest": Image.Resampling.NEAREST,
    "lanczos": Image.Resampling.LANCZOS,
    "random": Image.Resampling.BICUBIC,  # As in open_clip without timm.
}
_RESIZE_MODES = ("shortest", "longest", "squash")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MAX_UNCROPPED = 64  # A strip so many times as long as its crop is cropped before it is scaled.


class ImageModality(Modality):
    name = noun = "image"
    suffixes = (
        *("jpg", "jpeg", "jpe", "jfif", "png", "webp", "gif"),
        *("bmp", "tif", "tiff", "avif", "ppm", "pgm"),
    )
    is_photographic = may_be_imagenet = True

    def measure(self, content: Content) -> dict[str, float]:
        width, height = self.thumbnail(content).size
        return {"width": width, "height": height}

    def measure_decoded(self, decoded: Any) -> dict[str, float]:
        width, height = as_image(decoded).size
        return {"width": width, "height": height}

    def apply(self, transform: ImageTransform, decoded: Any, random: Random | None) -> np.ndarray:
        """`decoded` is a Pillow image, or an array that `as_image` takes."""
        return transform.transform(as_image(decoded), random)

    def as_content(self, decoded: Any) -> Content | None:
        if not (isinstance(decoded, Image.Image) or hasattr(decoded, "__array__")):
            return None
        try:
            as_image(decoded).save(encoded := io.BytesIO(), "bmp")
        except OSError as error:  # Pillow decodes an opened file only now.
            raise BadSample(f"the image cannot be decoded: {error}.") from None
        return encoded.getvalue()

    def preview(self, image: Transform) -> tuple[Transform, Draw]:
        return image, lambda pixels, side: Image.fromarray(pixels)

    def thumbnail(self, content: Content) -> Image.Image:
        assert isinstance(content, bytes)
        return decode_image(content)

    def trial_inputs(self, transform: ImageTransform) -> tuple[list[Any], list[Any]]:
        # At three to one, a centre crop falls on whole pixels however a library rounds.
        random, shapes = np.random.default_rng(0), [(100, 300, 3), (300, 100, 3)]
        images = [Image.fromarray(random.integers(0, 256, x, np.uint8)) for x in shapes]
        return images, [transform.transform(image, None) for image in images]


@dataclass(frozen=True)
class ImageTransform:
    """Gives uint8 [h, w, 3]: a random crop in training, and open_clip's transform otherwise."""

    size: tuple[int, int]
    """Height and width."""
    interpolation: str = "bicubic"
    resize_mode: str = "shortest"
    fill: int = 0
    augmentation: Augmentation = field(default_factory=Augmentation)
    fast: bool = field(default=False, repr=False, kw_only=True)
    """Whether torch scales a random crop. Evaluation is the same, so it keys no cache."""

    def __post_init__(self) -> None:
        if self.interpolation not in _FILTERS:
            raise unknown_name("interpolation", self.interpolation, _FILTERS)
        if self.resize_mode not in _RESIZE_MODES:
            raise unknown_name("resize mode", self.resize_mode, _RESIZE_MODES)

    def __call__(self, content: Content, random: Random | None) -> np.ndarray:
        assert isinstance(content, bytes)
        if random is None:
            return self.transform(decode_image(content), None)
        if self._is_fast and (pixels := self._decode_if_bare(content)) is not None:
            crop = self.augmentation.crop(pixels.shape[1], pixels.shape[0], random)
            return self._augment_pixels(pixels, crop, random)
        with decoding("image", content):
            image, orientation = _open(content)
            width, height = image.size[::-1] if orientation >= 5 else image.size
            left, top, right, bottom = self.augmentation.crop(width, height, random)
            spare = min((right - left) / self.size[1], (bottom - top) / self.size[0])
            scale = _decode_smaller(image, spare)
            box = left * scale, top * scale, right * scale, bottom * scale
            is_usual = (image.format, image.mode, orientation) == ("JPEG", "RGB", 1)
            is_fast = self._is_fast and is_usual and is_whole(box)
            if is_fast and (pixels := decode_jpeg(content, *image.size)) is not None:
                return self._augment_pixels(pixels, box, random)
            image = as_seen(image, orientation)
        # A reduced JPEG ends in a partial pixel, which mirroring brings to the front.
        x = image.width - width * scale if orientation in (2, 3, 6, 7) else 0
        y = image.height - height * scale if orientation in (3, 4, 7, 8) else 0
        return self._augment(image, (x + box[0], y + box[1], x + box[2], y + box[3]), random)

    def transform(self, image: Image.Image, random: Random | None) -> np.ndarray:
        """The same for an image that is already decoded, in mode RGB or L."""
        if random is None:
            return _pixels(self._fit(image))
        return self._augment(image, self.augmentation.crop(*image.size, random), random)

    @property
    def _is_fast(self) -> bool:
        return self.fast and self.interpolation in FAST_FILTERS

    def _decode_if_bare(self, content: bytes) -> np.ndarray | None:
        """Unless it is large enough to be decoded at a smaller size."""
        if (size := bare_jpeg_size(content)) is None or size[0] * size[1] > MAX_PIXELS:
            return None
        is_large = size[0] >= 2 * self.size[1] and size[1] >= 2 * self.size[0]
        return None if is_large else decode_jpeg(content, *size)

    def _augment_pixels(self, pixels: np.ndarray, box: Box, random: Random) -> np.ndarray:
        pixels = resize_crop(pixels, box, self.size, self.interpolation)
        if not self.augmentation.changes_colours:
            return pixels
        return _pixels(self.augmentation.recolour(Image.fromarray(pixels), random))

    def _augment(self, image: Image.Image, box: Box, random: Random) -> np.ndarray:
        if self._is_fast and is_whole(box):
            return self._augment_pixels(_pixels(image), box, random)
        image = image.resize(self.size[::-1], _FILTERS[self.interpolation], box)
        return _pixels(self.augmentation.recolour(_rgb(image), random))

    def _fit(self, image: Image.Image) -> Image.Image:
        height, width = self.size
        w, h = self._scaled_size(*image.size)
        left, top = _centred(w, width), _centred(h, height)
        resample = _FILTERS[self.interpolation]
        if w * h > _MAX_UNCROPPED * width * height:
            x, y = image.width / w, image.height / h
            right, bottom = (
                min((left + width) * x, image.width),
                min((top + height) * y, image.height),
            )
            return image.resize((width, height), resample, (left * x, top * y, right, bottom))
        image = image.resize((w, h), resample)
        if w >= width and h >= height:
            return image.crop((left, top, left + width, top + height))
        canvas = Image.new("RGB", (width, height), (self.fill,) * 3)
        canvas.paste(image, (-left, -top))
        return canvas

    def _scaled_size(self, w: int, h: int) -> tuple[int, int]:
        height, width = self.size
        if self.resize_mode == "squash":
            return width, height
        if self.resize_mode == "shortest" and width == height:  # torchvision rounds down here.
            return (width, int(width * h / w)) if w <= h else (int(width * w / h), height)
        ratio = (max if self.resize_mode == "longest" else min)(h / height, w / width)
        return max(1, round(w / ratio)), max(1, round(h / ratio))


def with_fast_resize(transform: Any) -> Any:
    """The transform with `fast` set, also where it holds one for images, as a video's does."""
    if isinstance(transform, ImageTransform):
        return replace(transform, fast=True)
    if not is_dataclass(transform) or isinstance(transform, type):
        return transform
    parts = {x.name: getattr(transform, x.name) for x in fields(transform) if x.init}
    changed = {name: new for name, x in parts.items() if (new := with_fast_resize(x)) is not x}
    return replace(transform, **changed) if changed else transform


def decode_image(content: bytes) -> Image.Image:
    """The upright image in mode RGB or L, on white where it is transparent."""
    with decoding("image", content):
        return as_seen(*_open(content))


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


def _centred(have: int, want: int) -> int:
    return round((have - want) / 2) if have >= want else -((want - have) // 2)


def _rgb(image: Image.Image) -> Image.Image:
    return image if image.mode == "RGB" else image.convert("RGB")


def _pixels(image: Image.Image) -> np.ndarray:
    return np.array(_rgb(image))


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadSample(_TOO_LARGE)


def _open(content: bytes) -> tuple[Image.Image, int]:
    """The image with only its header read, and its EXIF orientation."""
    Image.preinit()
    common = content.startswith((b"\xff\xd8", b"\x89PNG"))
    if not common:
        Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        image = Image.open(io.BytesIO(content), formats=formats)
    except Image.DecompressionBombError:
        raise BadSample(_TOO_LARGE) from None
    check_pixels(*image.size)
    orientation = 1
    if "exif" in image.info:  # A TIFF has none there, and Pillow turns it by itself.
        with contextlib.suppress(Exception):  # Damaged metadata does not spoil the pixels.
            orientation = int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image, orientation if orientation in _TURNS else 1


def _decode_smaller(image: Image.Image, spare: float) -> float:
    """Has a JPEG decode at 1/2, 1/4 or 1/8 of its size, for much less work. Returns that scale."""
    width, height = image.size
    reduced = spare >= 2 and image.draft(None, (int(width / spare) or 1, int(height / spare) or 1))
    return reduced[1][2] / width if reduced else 1


def as_seen(image: Image.Image, orientation: int) -> Image.Image:
    image.load()
    if image.mode.startswith("I") or image.mode == "F":
        levels = np.nan_to_num(np.asarray(image, np.float32))
        white = (
            1 if image.mode == "F" and levels.max() <= 1 else 255 if image.mode == "F" else 65535
        )
        image = Image.fromarray((levels * (255 / white)).round().clip(0, 255).astype(np.uint8))
    elif image.has_transparency_data:
        white_page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white_page, image.convert("RGBA"))
    if image.mode not in ("RGB", "L"):
        image = image.convert("RGB")
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image
