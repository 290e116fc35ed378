"""Encoders without a text tower give the features of their own libraries."""

import numpy as np
import pytest
import soundfile
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import hvdclip
from hvdclip.errors import UserError
from tests.models.backbones import write_backbone


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Two classes of images and of clips, in several sizes, and each file with a caption."""
    folder, random = tmp_path_factory.mktemp("files"), np.random.default_rng(0)
    for number in range(6):
        for kind in ("images", "audio"):
            (folder / kind / "ab"[number // 3]).mkdir(parents=True, exist_ok=True)
        name = f"{'ab'[number // 3]}/{number}"
        pixels = random.integers(0, 256, (20 + 9 * number, 50, 3), np.uint8)
        image = Image.fromarray(pixels).convert("L" if number == 1 else "RGB")
        image.save(folder / f"images/{name}.png")
        clip = random.normal(0, 0.1, 6000 * (1 + number % 4))
        soundfile.write(folder / f"audio/{name}.wav", clip, 16000, "FLOAT")
    return folder


def embed(model, data, output, **flags):
    summary = hvdclip.embed(model=model, data=data, output=output, features="pooled", **flags)
    return summary, torch.from_numpy(np.load(output / "features.npy"))


def images_in(files):
    return [Image.open(x).convert("RGB") for x in sorted(files.glob("images/*/*.png"))]


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_timm_model(files, tmp_path, name):
    network = timm.create_model(name).eval()
    save_file(network.state_dict(), weights := tmp_path / "weights.safetensors")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    pixels = torch.stack(list(map(transform, images_in(files))))
    wanted = network.forward_head(network.forward_features(pixels), pre_logits=True)
    summary, got = embed(f"timm:{name}", files / "images", tmp_path / "out", pretrained=weights)
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=0)
    assert summary["pooling"] == "pre_logits" and not summary["notes"]
    assert (
        "random weights" in embed(f"timm:{name}", files / "images", tmp_path / "b")[0]["notes"][0]
    )


@pytest.mark.parametrize(
    ("kind", "asked", "stated", "pool"),
    [
        ("dinov2", None, "pooler_output", lambda x: x.pooler_output),
        ("dinov2", "mean", "mean", lambda x: x.last_hidden_state.mean(1)),
        ("vit", None, "cls", lambda x: x.last_hidden_state[:, 0]),
        ("resnet", None, "pooler_output", lambda x: x.pooler_output.flatten(1)),
    ],
)
def test_a_vision_encoder(files, tmp_path, kind, asked, stated, pool):
    network, processor = write_backbone(tmp_path / kind, kind)
    wanted = pool(network.base_model(**processor(images_in(files), return_tensors="pt")))
    summary, got = embed(f"hf:{tmp_path / kind}", files / "images", tmp_path / "out", pooling=asked)
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=0)
    assert summary["pooling"] == stated


@pytest.mark.parametrize("kind", ["whisper", "wav2vec2"])
def test_an_audio_encoder_reads_each_clip_as_if_alone(files, tmp_path, kind):
    network, extractor = write_backbone(tmp_path / kind, kind)
    network, wanted = network.get_encoder() if kind == "whisper" else network, []
    for path in sorted(files.glob("audio/*/*.wav")):
        inputs = extractor(soundfile.read(path)[0], sampling_rate=16000, return_tensors="pt")
        wanted.append(network(**inputs).last_hidden_state.mean(1))
    summary, got = embed(tmp_path / kind, files / "audio", tmp_path / "out")
    torch.testing.assert_close(got, torch.cat(wanted), atol=1e-5, rtol=0)
    assert summary["pooling"] == "mean"


def test_what_needs_a_text_tower_is_refused(files, tmp_path):
    model, data = "timm:test_resnet", files / "images"
    for call in (
        lambda: hvdclip.evaluate(model=model, task="zeroshot", data=data),
        lambda: hvdclip.train(model=model, train_data=data, epochs=1, logs=tmp_path),
        lambda: hvdclip.load_model(model).encode_text("a dog"),
    ):
        with pytest.raises(UserError, match="no text tower"):
            call()
    with pytest.raises(UserError, match="Leave out --pooling"):
        embed(model, data, tmp_path / "out", pooling="mean")
