import struct
import zlib
from dataclasses import replace
from random import Random
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageOps

from hvdclip.data.modalities import fast_images
from hvdclip.data.modalities.image import (
    Augmentation,
    ImageTransform,
    decode_image,
    with_fast_resize,
)
from hvdclip.data.modalities.video import VideoTransform
from hvdclip.data.sample import BadSample
from hvdclip.errors import UserError
from tests.data.files import encode, noise


def smooth(size):
    return noise(0, (6, 5)).resize(size, Image.Resampling.BICUBIC)


def distance(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize("mode", ["shortest", "longest", "squash"])
def test_evaluation_equals_open_clip(interpolation, mode):
    from open_clip.transform import image_transform

    for size in [(32, 32), (24, 40), (33, 17)]:
        theirs = image_transform(size, False, (0, 0, 0), (1, 1, 1), mode, interpolation, 77)
        ours = ImageTransform(size, interpolation, mode, 77)
        for shape in [(28, 28), (101, 64), (64, 103), (300, 31), (32, 32), (7, 9)]:
            for image in (noise(1, shape), noise(1, shape).convert("L")):
                expected = (theirs(image) * 255).round().permute(1, 2, 0).numpy()
                found = ours(encode(image, "PNG"), None)
                assert found.dtype == np.uint8 and (found == expected).all(), (size, shape)


@pytest.mark.parametrize("size", [(256, 256), (300, 240), (500, 100)])
def test_crops_are_distributed_as_torchvision_draws_them(size):
    import torch
    from torchvision.transforms import RandomResizedCrop

    torch.manual_seed(0)
    image, augmentation, random = Image.new("L", size), Augmentation.parse(()), Random(0)
    theirs = np.array(
        [RandomResizedCrop.get_params(image, (0.9, 1), (3 / 4, 4 / 3)) for _ in range(600)]
    )
    left, top, right, bottom = np.array([augmentation.crop(*size, random) for _ in range(600)]).T
    ours = np.stack([top, left, bottom - top, right - left], 1)
    assert ours.mean(0) == pytest.approx(theirs.mean(0), abs=1.2)
    assert ours.std(0) == pytest.approx(theirs.std(0), abs=1.2)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_pictures_are_turned_upright(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = smooth((403, 301))
    content = (
        encode(stored, kind, exif=exif, quality=95)
        if kind != "TIFF"
        else encode(stored, kind, exif=exif)
    )
    stored.info["exif"] = exif.tobytes()
    upright = ImageOps.exif_transpose(stored)
    assert distance(decode_image(content), upright) < 3
    # The JPEG is decoded at an eighth of its size, and must show the same crop.
    prepare = ImageTransform((24, 24), augmentation=Augmentation(scale=(0.5, 1)))
    assert distance(prepare(content, Random(3)), prepare.transform(upright, Random(3))) < 3
    for side in (24, 250):
        usual = replace(prepare, size=(side, side))
        found = with_fast_resize(usual)(content, Random(3))
        assert distance(found, usual.transform(upright, Random(3))) < 3


def test_every_mode_gives_what_a_person_sees():
    colour = smooth((48, 40))
    grey = colour.convert("L")
    clear = colour.convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 24, 40))
    on_white = colour.copy()
    on_white.paste("white", (0, 0, 24, 40))
    cases = {
        "grey": (encode(grey), grey),
        "palette": (encode(colour.quantize(), "PNG"), colour),
        "alpha": (encode(clear, "PNG"), on_white),
        "palette with alpha": (encode(clear, "GIF"), on_white),
        "grey with alpha": (encode(clear.convert("LA"), "PNG"), on_white.convert("L")),
        "cmyk": (encode(colour.convert("CMYK"), quality=95), colour),
        "16-bit": (encode(Image.fromarray(np.asarray(grey, np.uint16) * 257), "PNG"), grey),
        "float": (encode(Image.fromarray(np.asarray(grey, np.float32) / 255), "TIFF"), grey),
        "webp": (encode(colour, "WEBP", lossless=True), colour),
    }
    for name, (content, expected) in cases.items():
        found = ImageTransform((40, 48))(content, None)
        assert distance(found, expected.convert("RGB")) < 9, name
        for size in [(8, 9), (30, 50)]:
            usual, fast = (ImageTransform(size, fast=x)(content, Random(0)) for x in (False, True))
            assert usual.shape == fast.shape == (*size, 3) and distance(usual, fast) < 6, name


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear", "lanczos"])
def test_the_fast_resize_gives_pillows_image(interpolation):
    for shape in [(256, 256), (300, 90), (40, 50), (1, 1), (2, 700)]:
        content = encode(smooth(shape), quality=95)
        usual = ImageTransform((224, 160), interpolation)
        with mock.patch.object(Augmentation, "crop", return_value=(0, 0, *shape)):
            ours, theirs = (x(content, Random(0)) for x in (with_fast_resize(usual), usual))
        assert np.abs(ours.astype(int) - theirs).max() <= 2 and distance(ours, theirs) < 0.3


def test_the_fast_resize_does_not_shift_the_crop_of_a_reduced_jpeg():
    noise = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)
    content = encode(Image.fromarray(noise).resize((640, 480), Image.Resampling.NEAREST))
    usual = ImageTransform((64, 64))
    for seed in range(20):
        ours, theirs = (x(content, Random(seed)) for x in (with_fast_resize(usual), usual))
        assert distance(ours, theirs) < 0.5


def test_the_fast_resize_reaches_videos_and_keys_no_cache():
    usual = VideoTransform(ImageTransform((8, 8)))
    assert (fast := with_fast_resize(usual)).frame.fast and repr(fast) == repr(usual)
    assert "fast" not in repr(fast)


def test_the_fast_decoder_agrees_with_pillow_on_damaged_files_too():
    def outcome(transform, content):
        try:
            return transform(content, Random(0)).tobytes()
        except BadSample as defect:
            return str(defect)

    def refuse(*_, **__):
        raise ValueError

    random, kinds = Random(0), set()
    for options in [{}, {"progressive": True}, {"subsampling": 0}, {"comment": "a"}]:
        intact = encode(smooth((67, 45)), **options)
        assert np.array_equal(fast_images.decode_jpeg(intact, 67, 45), decode_image(intact))
        for side in (8, 40) * 100:
            content, at = bytearray(intact), random.randrange(len(intact))
            content[at : at + random.choice([0, 1, 1, 1, 10**6])] = random.randbytes(1)
            transform = ImageTransform((side, side), fast=True)
            found = outcome(transform, bytes(content))
            with mock.patch.object(fast_images.simplejpeg, "decode_jpeg", refuse):
                assert found == outcome(transform, bytes(content))
            kinds.add(type(found))
    assert kinds == {bytes, str}


def claiming(width, height):
    content = encode(noise(0), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("random", [None, Random(0)])
def test_broken_pictures_are_bad_samples(random):
    jpeg, png = encode(noise(0, (200, 200))), encode(noise(0), "PNG")
    for content, reason in [
        (jpeg[: len(jpeg) // 2], "truncated"),
        (png[: len(png) // 2], "truncated"),
        (b"", "empty"),
        (b"\n<!DOCTYPE html><title>404</title>", "web page"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n", r"identify image file\. Fetch"),
        (claiming(13_000, 13_000), "over 150,000,000 pixels"),
        (claiming(100_000, 100_000), "over 150,000,000 pixels"),
    ]:
        for transform in (ImageTransform((16, 16)), ImageTransform((160, 160), fast=True)):
            with pytest.raises(BadSample, match=reason):
                transform(content, random)


def test_a_long_strip_is_cropped_before_it_is_scaled():
    strip = Image.new("L", (1, 60_000))
    strip.paste(200, (0, 29_000, 1, 31_000))
    assert (ImageTransform((224, 224))(encode(strip, "PNG"), None) == 200).all()


@pytest.mark.parametrize("fast", [False, True])
def test_colour_augmentation(fast):
    content, words = encode(smooth((40, 40))), ["scale=(1, 1)", "ratio=(1,", "1)"]

    def draw(*more):
        augmentation = Augmentation.parse([*words, *more])
        return ImageTransform((40, 40), augmentation=augmentation, fast=fast)(content, Random(1))

    assert (draw() == np.asarray(decode_image(content))).all()
    assert np.ptp(draw("gray_scale_prob=1"), axis=2).max() == 0
    for jitter in np.eye(4) * 0.4:
        setting = f"color_jitter={jitter.tolist()}"
        assert distance(draw(setting, "color_jitter_prob=1"), draw()) > 0.3
        assert distance(draw(setting, "color_jitter_prob=0"), draw()) == 0


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("scale=0.5", r"like \(0.8, 1.0\)"),
        ("scale=(1,0.5)", "rising"),
        ("scale", "Write KEY=VALUE"),
        ("gray_scale_prob=2", "probability"),
        ("use_timm=True", "timm"),
        ("color_jitter=0.4", "go together"),
        ("blur=1", "Use one of"),
    ],
)
def test_a_wrong_augmentation_is_refused(word, message):
    with pytest.raises(UserError, match=message):
        Augmentation.parse([word])
