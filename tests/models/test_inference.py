"""`hvdclip.load_model`."""

import sys

import numpy as np
import pytest
import torch
from PIL import Image

from hvdclip import UserError, load_model
from tests import jobs
from tests.data.files import sound


def test_importing_hvdclip_stays_light():
    check = (
        "import sys, hvdclip; assert 'load_model' in dir(hvdclip) and 'torch' not in sys.modules"
    )
    jobs.run(sys.executable, "-c", check)


def test_every_form_of_a_picture_gives_one_vector(training, tmp_path):
    model, file = load_model(training.model, batch_size=4), training.data.with_name("0.png")
    pixels = np.array(Image.open(file))
    turned, exif = Image.fromarray(np.rot90(pixels)), Image.Exif()
    exif[0x0112] = 6
    turned.save(tmp_path / "turned.png", exif=exif)
    forms = [file, str(file), file.read_bytes(), Image.open(tmp_path / "turned.png"), pixels]
    forms += [
        pixels / 255,
        torch.from_numpy(pixels).permute(2, 0, 1),
        Image.open(file).convert("RGBA"),
    ]
    one = model.encode_image(file)
    assert one.shape == (16,) and one.norm() == pytest.approx(1)
    assert (model.encode_image(forms) - one).abs().max() < 1e-6
    assert model.encode_image(np.stack([pixels] * 5)).shape == (5, 16)
    assert model.encode_image(pixels[..., 0]).shape == (16,)
    assert model.encode_image([]).shape == (0, 16)
    assert model.encode_text(x for x in "abc").shape == (3, 16)
    for given, message in [
        ([file, tmp_path / "absent.png"], "absent.png: the file cannot be read"),
        ([file, b"<html>"], "input 1: the image cannot be decoded"),
        (pixels / 100 - 1, "do not normalise"),
        (None, "its shape"),
    ]:
        with pytest.raises(UserError, match=message):
            model.encode_image(given)
    with pytest.raises(UserError, match="input 1: it is a float"):
        model.encode_text(["a", float("nan")])
    with pytest.raises(UserError, match="Use encode_image"):
        model.encode_audio(file)


def test_every_form_of_a_sound_gives_one_vector():
    model = load_model("tiny-audio")
    stereo = np.random.default_rng(0).integers(-9999, 9999, (22_050, 2), np.int16)
    forms = [stereo, stereo.T / 32768, torch.from_numpy(stereo.mean(1) / 32768)]
    one = model.encode_audio(sound(stereo, 22_050))
    assert (model.encode_audio(forms, 22_050) - one).abs().max() < 1e-5
    assert model.encode_audio(stereo, sample_rate=22_050).shape == one.shape == (128,)
    for arguments, message in [
        ([stereo], "sample_rate="),
        ([np.zeros((20, 999)), 8000], "as a list of arrays"),
        ([np.full(99, np.nan), 8000], "not finite"),
    ]:
        with pytest.raises(UserError, match=message):
            model.encode_audio(*arguments)
