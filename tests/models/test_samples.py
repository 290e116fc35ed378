"""Stored models still give the vectors that they gave when the samples were saved."""

import json
import shutil

import numpy as np
import pytest

from hvdclip import UserError, load_model
from tests.jobs import ROOT

SAMPLES = ROOT / "tests/samples/models"


def vectors_of(folder):
    model, ramp = load_model(folder), np.linspace(0, 1, 9000)
    if "audio" in folder.name:
        first = model.encode_audio(np.sin(4000 * ramp**2), 16_000)
    else:
        first = model.encode_image(ramp.reshape(50, 60, 3))
    return [*first[:4].tolist(), *model.encode_text("A dog")[:4].tolist()]


@pytest.mark.parametrize("name", ["tiny-audio-v1", "timm-text-v1"])
def test_stored_models_open_and_later_ones_are_refused(name, tmp_path):
    expected = json.loads((SAMPLES / "vectors.json").read_text())[name]
    assert vectors_of(SAMPLES / name) == pytest.approx(expected, abs=1e-3)
    config = shutil.copytree(SAMPLES / name, tmp_path / name) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 2}))
    with pytest.raises(UserError, match="Upgrade hvdclip"):
        load_model(tmp_path / name)


def test_a_stored_text_checkpoint_keeps_its_pooling_and_prompt():
    vector = load_model(SAMPLES.parent / "text-checkpoint-v1").encode_text("ban del", query=True)
    assert vector[:4].tolist() == pytest.approx([0.2616, -0.50969, -0.31936, 0.56231], abs=1e-3)
