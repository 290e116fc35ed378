"""ONNX exports, opened by their cards' own examples. Converting a tower takes a few seconds."""

import sys

import numpy as np
import pytest
import torch
from PIL import Image

from hvdclip import UserError, load_model
from hvdclip.config.model import ModelConfig
from hvdclip.models.registry import build_model
from tests.datasets import write_model
from tests.jobs import require
from tests.models.folders import command
from tests.text.encoders import write_encoder


def exported(model, folder):
    """The names that the card's example defines."""
    require("onnx", "onnxruntime", "onnxscript")
    command("export", model, "--format", "onnx", "--output", folder)
    example = (folder / "README.md").read_text().split("```python")[1].split("```")[0]
    exec(example.replace('folder = "."', ""), names := {"folder": folder})
    assert not any(torch.__path__[0].encode() in x.read_bytes() for x in folder.glob("*.onnx"))
    return names


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected.numpy(), atol=1e-5)


def test_an_image_text_model(tmp_path):
    name = write_model(tmp_path / "model", {"layers": 1}, {"layers": 1})
    card, model = exported(name, tmp_path / "out"), load_model(name)
    assert_close(card["images"], model.encode_image([Image.new("RGB", (640, 480), "red")]))
    assert_close(card["texts"], model.encode_text(["a dog"]))
    metadata = card["text_model"].get_modelmeta().custom_metadata_map
    assert metadata["hvdclip_format_version"] == "1"
    assert float(metadata["logit_scale"]) == pytest.approx(1 / 0.07)
    with pytest.raises(UserError, match="ONNX"):
        load_model(tmp_path / "out")
    with pytest.raises(UserError, match="is an ONNX export"):
        command("export", tmp_path / "out", "--output", tmp_path / "again")


def test_an_audio_text_model(tmp_path):
    card, model = exported("tiny-audio", tmp_path / "out"), load_model("tiny-audio")
    tone = np.sin(np.arange(card["rate"]) / 5)
    assert_close(card["clips"], model.encode_audio([tone], sample_rate=card["rate"]))
    assert_close(card["texts"], model.encode_text(["a dog"]))


def test_a_text_encoder_keeps_its_prompts_at_any_size_and_length(tmp_path):
    plain = write_encoder(tmp_path / "plain", num_hidden_layers=1)
    prompts = {"query_prompt": "query: ", "document_prompt": "passage: "}
    build_model(ModelConfig(model=str(plain), **prompts)).save_pretrained(
        name := tmp_path / "model"
    )
    card, model = exported(name, tmp_path / "out"), load_model(name)
    assert_close(card["queries"], model.encode_text(["what barks?"], query=True))
    assert_close(card["documents"], model.encode_text(["A dog barks."]))
    texts = ["ban gel " * n for n in range(0, 100, 9)]
    assert_close(
        card["embed"](card["document_model"], "passage: ", texts), model.encode_text(texts)
    )


def test_a_missing_package_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(UserError, match=r"pip install.* onnxscript.*extra `onnx`"):
        command("export", "tiny", "--format", "onnx", "--output", tmp_path / "out")
