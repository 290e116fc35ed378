"""`--force-image-size` and `--force-context-length`, against open_clip's own."""

import json

import numpy as np
import open_clip
import pytest
import torch
from safetensors.torch import save_file

import hvdclip
from hvdclip.config.model import ModelConfig
from hvdclip.data.modalities.registry import find_modality
from hvdclip.errors import UserError
from hvdclip.models.registry import build_model
from hvdclip.runs import checkpoints, layout
from tests.datasets import write_model
from tests.models.folders import command, train, write_open_clip_with_bert

SIZES = {"force_image_size": 64, "force_context_length": 20}
IMAGE = np.random.default_rng(0).integers(0, 256, (70, 90, 3), np.uint8)
TEXTS = ["a dog", "far too long " * 20]
RESNET = {"layers": [1] * 4, "width": 8, "image_size": 32}
TIMM = {"timm_model_name": "test_vit", "timm_pool": "token", "image_size": 160}


def with_weights(folder, *settings, **more):
    name = write_model(folder, *settings, **more)
    save_file(open_clip.create_model(name).state_dict(), folder / "open_clip_model.safetensors")
    return name


@torch.no_grad()
def vectors_of(model):
    model.network.eval()
    pixels = find_modality("image").apply(model.a.transform(), IMAGE, None)
    assert pixels.shape == (64, 64, 3)
    return model.a.embed(model.a.collate([pixels])), model.b.embed(model.b.collate(TEXTS))


def rebuilt(model, folder):
    """As from a checkpoint, without the flags."""
    folder.mkdir()
    model.save_architecture(folder)
    save_file(model.network.state_dict(), weights := folder.with_suffix(".safetensors"))
    return build_model(ModelConfig(model=str(folder), pretrained=str(weights)))


@pytest.mark.parametrize("vision", [RESNET, TIMM], ids=["resnet", "timm"])
def test_the_weights_are_those_of_open_clips_flags(vision, tmp_path):
    name = with_weights(tmp_path / "model", vision)
    file = str(tmp_path / "model/open_clip_model.safetensors")
    model = build_model(ModelConfig(model=name, pretrained=file, **SIZES))
    theirs = open_clip.create_model(name, **SIZES).state_dict()
    torch.testing.assert_close(model.network.state_dict(), theirs, atol=0, rtol=0)
    torch.testing.assert_close(vectors_of(rebuilt(model, tmp_path / "saved")), vectors_of(model))


@pytest.mark.parametrize("kind", ["clip", "siglip", "chinese_clip"])
def test_transformers_models_keep_their_sizes(kind, folder_of, tmp_path):
    model = build_model(ModelConfig(model=str(folder_of(kind)), **SIZES))
    assert model.b.collate(TEXTS)["input_ids"].shape == (2, 20)
    torch.testing.assert_close(vectors_of(rebuilt(model, tmp_path / "saved")), vectors_of(model))


def test_a_run_its_results_and_its_exports_keep_the_sizes(training, tmp_path):
    name = with_weights(tmp_path / "model")
    flags = ["--force-image-size", 64, "--force-context-length", 20, "--workers", 0]
    run = train(name, training.data, tmp_path / "run", *flags, "--stop-at-step", 1)
    command("train", "--resume", run)
    start = checkpoints.read_weights(layout.start_path(run))
    torch.testing.assert_close(start, dict(open_clip.create_model(name, **SIZES).state_dict()))
    trained = vectors_of(build_model(ModelConfig(model=str(run))))
    command("export", run, "--output", tmp_path / "out")
    exported = build_model(ModelConfig(model=str(tmp_path / "out")))
    torch.testing.assert_close(vectors_of(exported), trained)
    # Resizing commutes with the conversion, so transformers' models interpolate as open_clip's do.
    command("export", name, "--format", "transformers", "--output", tmp_path / "hf")
    converted = build_model(ModelConfig(model=str(tmp_path / "hf"), **SIZES)).network.state_dict()
    for tower, own in [("vision", "visual."), ("text", "")]:
        table = converted[f"{tower}_model.embeddings.position_embedding.weight"]
        torch.testing.assert_close(table, start[f"{own}positional_embedding"])
    hvdclip.embed(model=name, data=training.data, output=tmp_path / "rows", workers=0, **SIZES)
    recorded = json.loads((tmp_path / "rows/embedding.json").read_text())
    assert recorded["force_image_size"] == 64
    command("search", tmp_path / "rows", "a dog")


def test_sizes_that_cannot_work_are_refused(folder_of, tmp_path):
    with_bert = write_open_clip_with_bert(tmp_path / "bert", folder_of("bert"))
    for model, name, size, message in [
        (write_model(tmp_path / "vit"), "image_size", 7, "Give 8 or more"),
        (folder_of("clip"), "image_size", 7, "Give 8 or more"),
        (write_model(tmp_path / "resnet", RESNET), "image_size", 63, "Give another size"),
        (write_model(tmp_path / "wide", {"image_size": [16, 64]}), "image_size", 32, "square"),
        (with_bert, "context_length", 41, "cannot run with --force-context-length 41"),
        (folder_of("bert"), "context_length", 9, "--max-length"),
        ("timm:test_resnet", "image_size", 32, "not for timm:test_resnet"),
        ("tiny-audio", "image_size", 32, "not for tiny-audio"),
    ]:
        with pytest.raises(UserError, match=message):
            build_model(ModelConfig(model=str(model), **{f"force_{name}": size}))
