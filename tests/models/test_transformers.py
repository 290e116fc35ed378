"""Two-tower models by `hf:`, and new pairs by `timm:`."""

import argparse
import json
import shutil

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from hvdclip import UserError, load_model
from hvdclip.config.loss import LossConfig
from hvdclip.config.model import ModelConfig, TowerConfig
from hvdclip.models.registry import build_model
from tests.models.folders import command, train, write_open_clip_with_bert
from tests.runs import last_checkpoint, records, weight_distance

TEXTS = ["a dog", "狗, 猫 and 2 more", "far too long " * 300]


def pictures():
    random = np.random.default_rng(0)
    return [Image.fromarray(random.integers(0, 256, (h, 41, 3), np.uint8)) for h in (3, 30, 77)]


def unit(output):
    return torch.nn.functional.normalize(output.pooler_output, dim=-1)


@pytest.mark.parametrize("kind", ["clip", "siglip", "chinese_clip"])
def test_vectors_are_the_librarys_own(folder_of, kind):
    network = transformers.AutoModel.from_pretrained(folder_of(kind))
    processor = transformers.AutoProcessor.from_pretrained(folder_of(kind))
    options = {"truncation": True, "max_length": 40, "return_tensors": "pt"}
    if kind == "siglip":
        options |= {"padding": "max_length", "return_attention_mask": False}
    model = load_model(f"hf:{folder_of(kind)}")
    expected = network.get_image_features(**processor(images=pictures(), return_tensors="pt"))
    assert (model.encode_image(pictures()) - unit(expected)).abs().max() < 1e-5
    alone = [unit(network.get_text_features(**processor.tokenizer([x], **options))) for x in TEXTS]
    assert (model.encode_text(TEXTS) - torch.cat(alone)).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("kind", "flags"), [("clip", ["--siglip"]), ("siglip", ["--siglip"]), ("chinese_clip", [])]
)
def test_training_ignores_cuts_and_its_run_outlives_the_folder(
    folder_of, training, tmp_path, kind, flags
):
    folder = shutil.copytree(folder_of(kind), tmp_path / "model")
    flags = [*flags, "--precision", "fp64", "--steps", 6, "--lr-scheduler", "const"]
    # Chinese-CLIP has dropout, so there only recomputation differs between the two runs.
    other = ["--grad-checkpointing", *["--batch-size", 3] * (kind != "chinese_clip")]
    run = train(f"hf:{folder}", training.data, tmp_path / "a", *flags)
    cut = train(f"hf:{folder}", training.data, tmp_path / "b", *flags, *other)
    assert weight_distance(cut, run) < 1e-8
    before = load_model(folder).encode_text(TEXTS)
    shutil.rmtree(folder)
    after = load_model(run).encode_text(TEXTS)
    assert (after - before).abs().max() > 1e-3
    assert torch.equal(after, load_model(last_checkpoint(run)).encode_text(TEXTS))
    command("embed", "--model", run, "--data", training.data, "--output", tmp_path / "features")
    first = load_model(run).encode_image(training.data.with_name("0.png")).numpy()
    assert np.abs(np.load(tmp_path / "features/features.npy")[0] - first).max() < 1e-5


def test_a_probe_fine_tunes_a_tower_that_pretrained_takes(folder_of, training, tmp_path):
    for split, numbers in [("train", range(12)), ("test", range(12, 18))]:
        rows = [f"{training.data.with_name(f'{x}.png')},{'rgb'[x % 3]}" for x in numbers]
        (tmp_path / f"{split}.csv").write_text("\n".join(["filepath,label", *rows]))
    data = ["--train-data", tmp_path / "train.csv", "--test-data", tmp_path / "test.csv"]
    flags = ["--finetune-epochs", 2, "--epochs", 200, "--output", tmp_path / "probe.json"]
    command("probe", "--model", f"hf:{folder_of('siglip')}", *data, *flags)
    assert json.loads((tmp_path / "probe.json").read_text())["metrics"]["lp_acc1"] == 1
    tuned = load_model(folder_of("siglip"), pretrained=tmp_path / "probe.tower.safetensors")
    plain = load_model(folder_of("siglip"))
    assert not torch.equal(tuned.encode_image(pictures()), plain.encode_image(pictures()))


def trainable(name, **locks):
    model = build_model(ModelConfig(model=str(name)))
    model.configure_training(TowerConfig(**locks))
    return {k for k, x in model.network.named_parameters() if x.requires_grad and "logit" not in k}


def test_locks_leave_the_top_layers(folder_of):
    both = {"lock_image": True, "lock_text": True}
    assert not trainable(folder_of("clip"), **both)
    top = trainable(folder_of("clip"), **both, lock_image_unlocked_groups=2)
    assert {name.partition(".self_attn")[0] for name in top if "q_proj" in name} == {
        "vision_model.encoder.layers.1"
    }
    assert {"visual_projection.weight", "vision_model.post_layernorm.bias"} < top
    top = trainable(folder_of("clap"), **both, lock_image_unlocked_groups=1)
    assert {x.split(".")[-2] for x in top} == {"norm", "linear1", "linear2"}


@pytest.mark.parametrize(
    ("picture", "text", "locked"),
    [
        ("test_resnet", "distilbert", "vision_model"),
        ("test_vit", "t5", "text_model"),
        ("test_efficientnet", "gpt2", None),
    ],
)
def test_any_timm_tower_pairs_with_any_text_tower(
    folder_of, training, tmp_path, picture, text, locked
):
    trunk = timm.create_model(picture)
    timm.models.save_for_hf(trunk, tmp_path / "picture", safe_serialization=True)
    shutil.copytree(folder_of(text), tmp_path / "text")
    name = f"timm:local-dir:{tmp_path / 'picture'}+hf:{tmp_path / 'text'}"
    before = build_model(ModelConfig(model=name)).network.state_dict()
    for key, tensor in trunk.state_dict().items():
        assert key.startswith(("head", "fc", "class")) or tensor.equal(
            before[f"vision_model.timm_model.{key}"]
        )
    flags = {
        "vision_model": ["--lock-image", "--lock-image-freeze-bn-stats"],
        "text_model": ["--lock-text"],
        None: ["--grad-checkpointing"],
    }
    run = train(name, training.data, tmp_path / "run", *flags[locked])
    after = load_file(last_checkpoint(run) / "model.safetensors")
    moved = {key.partition(".")[0] for key, x in after.items() if not x.equal(before[key])}
    assert moved == {key.partition(".")[0] for key in before} - {locked}
    shutil.rmtree(tmp_path / "picture"), shutil.rmtree(tmp_path / "text")
    model = load_model(run)
    assert model.encode_image(pictures()).shape == (3, 512)
    assert (model.encode_text(TEXTS)[0] - model.encode_text(TEXTS[0])).abs().max() < 1e-5


def test_code_in_a_folder_runs_only_when_asked_for(folder_of, tmp_path, monkeypatch):
    folder = shutil.copytree(folder_of("clip"), tmp_path / "model")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    (folder / "own.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Own(transformers.CLIPTokenizer): pass\n"
    )
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    load_model(folder)
    assert not (tmp_path / "ran").exists()
    load_model(folder, trust_remote_code=True)
    assert (tmp_path / "ran").exists()


def test_open_clip_checkpoints_are_starting_weights(training, tmp_path):
    source = build_model(ModelConfig(model=training.model), seed=5).network
    weights = {f"module.{name}": x for name, x in source.state_dict().items()}
    optimizer = torch.optim.AdamW(source.parameters()).state_dict()
    content = {"epoch": 3, "name": "run", "state_dict": weights, "optimizer": optimizer}
    torch.save(content, tmp_path / "epoch_3.pt")
    flags = ["--pretrained", tmp_path / "epoch_3.pt", "--lr", 0]
    run = train(training.model, training.data, tmp_path / "run", *flags)
    found = load_file(last_checkpoint(run) / "model.safetensors")
    assert all(found[name].equal(x) for name, x in source.state_dict().items())
    assert len(records(run)) == 2


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_pickles_are_refused(folder_of, training, tmp_path):
    for extra in (Payload(tmp_path / "ran"), argparse.Namespace(lr=1)):
        torch.save({"state_dict": {}, "args": extra}, tmp_path / "bad.pt")
        for model in (training.model, folder_of("clip")):
            with pytest.raises(UserError, match="unpickles nothing else"):
                load_model(model, pretrained=tmp_path / "bad.pt")
    assert not (tmp_path / "ran").exists()


def test_an_open_clip_run_outlives_its_text_towers_folder(folder_of, training, tmp_path):
    name = write_open_clip_with_bert(tmp_path / "model", folder_of("bert"))
    run = train(name, training.data, tmp_path / "run")
    before = load_model(run).encode_text(TEXTS)
    shutil.rmtree(tmp_path / "model")
    assert torch.equal(load_model(run).encode_text(TEXTS), before)


def test_mistakes_get_one_message(folder_of, tmp_path):
    def copy(name, *removed):
        return shutil.copytree(
            folder_of("clip"), tmp_path / name, ignore=shutil.ignore_patterns(*removed)
        )

    weights = load_file(folder_of("clip") / "model.safetensors")
    del weights["text_projection.weight"]
    save_file(weights, copy("partial", "*.safetensors") / "model.safetensors")
    (copy("blip", "*") / "config.json").write_text('{"model_type": "blip", "vision_config": {}}')
    for name, message in [
        (tmp_path / "partial", "first text_projection.weight"),
        (copy("mute", "tokenizer*"), "no tokenizer files"),
        (tmp_path / "blip", "is a blip model"),
        (folder_of("clip") / "model.safetensors", "--pretrained"),
        (f"timm:test_vitt+hf:{folder_of('bert')}", "nearest are: test_vit"),
        (f"timm:test_vit+hf:{folder_of('clip')}", "not a text model"),
    ]:
        with pytest.raises(UserError, match=message):
            load_model(name)
    with pytest.raises(UserError, match="--pooling is for text encoders"):
        build_model(ModelConfig(model="tiny-audio", pooling="cls"), LossConfig())
