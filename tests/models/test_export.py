import json
import multiprocessing
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from hvdclip import UserError, load_model
from hvdclip.errors import JobStop
from hvdclip.export import exporter, for_open_clip
from tests import jobs
from tests.data.files import sound
from tests.datasets import write_model
from tests.models.folders import command, train, write_open_clip_with_bert

TEXTS = ["A red thing!", "it's 20 cafés, über 狗", "far too long " * 300]


def test_every_export_gives_the_runs_vectors_without_hvdclip(folder_of, training, sounds, tmp_path):
    random = np.random.default_rng(0)
    picture, texts = tmp_path / "picture.png", tmp_path / "texts.csv"
    Image.fromarray(random.integers(0, 256, (40, 60, 3), np.uint8)).save(picture)
    texts.write_text("anchor,positive\n" + "".join(f"what is {x},it is {x}\n" for x in range(8)))
    for rate in (16_000, 48_000):
        (tmp_path / f"{rate}.wav").write_bytes(sound(random.normal(0, 0.1, rate // 3), rate))
    with_bert = write_open_clip_with_bert(tmp_path / "model", folder_of("bert"))
    quick = write_model(tmp_path / "quick", quick_gelu=True, custom_text=True)
    decoder = {"context_length": 12, "width": 16, "heads": 2, "layers": 1}
    coca = write_model(
        tmp_path / "coca",
        vision={"attentional_pool": True, "attn_pooler_heads": 2, "output_tokens": True},
        text={"width": 16, "embed_cls": True, "output_tokens": True},
        multimodal_cfg=decoder,
        custom_text=True,
    )
    pictures = training.data, picture
    # The model, its data and a sample, the flags of training, and the formats to export.
    cases = {
        "vit": (training.model, *pictures, [], [None, "transformers"]),
        "quick": (quick, *pictures, ["--siglip", "--precision", "fp64"], [None, "transformers"]),
        "coca": (coca, *pictures, [], [None]),
        "with_bert": (with_bert, *pictures, [], [None]),
        "clip": (folder_of("clip"), *pictures, [], [None]),
        "siglip": (folder_of("siglip"), *pictures, ["--siglip"], [None]),
        "chinese": (folder_of("chinese_clip"), *pictures, [], [None]),
        "pair": (f"timm:test_resnet+hf:{folder_of('t5')}", *pictures, [], [None]),
        "clap": (folder_of("clap"), sounds, tmp_path / "48000.wav", ["--mlp-loss"], [None]),
        "fused": (folder_of("clap-fused"), sounds, tmp_path / "48000.wav", [], [None]),
        "tiny_audio": ("tiny-audio", sounds, tmp_path / "16000.wav", [], [None]),
        "text": (folder_of("bert"), texts, texts, ["--query-prompt", "q: "], [None]),
    }
    for name, (model, data, _, flags, _) in cases.items():
        train(model, data, tmp_path / "runs" / name, *flags)
    shutil.rmtree(tmp_path / "model")
    work, expected = [], {}
    for name, (_, _, file, _, formats) in cases.items():
        for kind in formats:
            run, folder = tmp_path / "runs" / name, tmp_path / f"{name}-{kind}"
            command("export", run, "--output", folder, *["--format", kind] * bool(kind))
            work.append({"folder": str(folder), "file": str(file), "texts": TEXTS})
            expected[folder] = vectors_of(run, file)
            if not kind:  # hvdclip reads its exports too, and runs none of their code.
                assert np.abs(vectors_of(folder, file) - expected[folder]).max() < 1e-5, name
    (tmp_path / "jobs.json").write_text(json.dumps(work))
    outsider = Path(__file__).with_name("outsider.py")
    env = {"HF_HUB_OFFLINE": 1, "HF_MODULES_CACHE": tmp_path / "modules"}
    jobs.run(sys.executable, outsider, tmp_path / "jobs.json", env=env)
    errors = {x.name: np.abs(np.load(f"{x}.npy") - own).max() for x, own in expected.items()}
    assert max(errors.values()) < 1e-5, errors


def vectors_of(name, file):
    model = load_model(name)
    if file.suffix == ".csv":
        first = model.encode_text(TEXTS, query=True)
    else:
        first = (model.encode_image if file.suffix == ".png" else model.encode_audio)([file])
    return torch.cat([first, model.encode_text(TEXTS)]).numpy()


def test_the_card_has_settings_and_results_but_no_paths(training, tmp_path):
    flags = ["--val-data", training.data, "--wd", 0.07]
    run = train(training.model, training.data, tmp_path / "run", *flags)
    command("export", run, "--output", tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert card.startswith("---\nlibrary_name: open_clip\n")
    for row in ["`--wd` | `0.07`", "`--train-data` | `pairs.csv`", "`image_to_text_R@1` | `0"]:
        assert row in card
    assert training.folder.name not in card


def test_an_export_that_differs_is_removed(training, tmp_path, monkeypatch):
    save = for_open_clip.save_tensors

    def spoil(path, tensors, metadata):
        save(path, tensors | {"visual.proj": tensors["visual.proj"].flip(1)}, metadata)

    monkeypatch.setattr(for_open_clip, "save_tensors", spoil)
    with pytest.raises(JobStop, match="vectors that differ"):
        command("export", training.model, "--output", tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("place", [(for_open_clip, "save_tensors"), (exporter, "_check")])
def test_the_next_export_clears_only_what_a_killed_one_left(training, tmp_path, place):
    forks = multiprocessing.get_context("fork")
    arrived = forks.Event()

    def export_until_there():
        setattr(*place, lambda *_: (arrived.set(), time.sleep(120)))
        command("export", training.model, "--output", tmp_path / "out")

    users = {tmp_path / x for x in (".out.2024", ".hvdclip-export-notes")}
    for folder in users:
        folder.mkdir()
        os.utime(folder, (0, 0))
    victim = forks.Process(target=export_until_there)
    victim.start()
    try:
        assert arrived.wait(60)
        live = set(tmp_path.rglob("*"))
        assert any(x.name == "open_clip_config.json" for x in live)
        command("export", training.model, "--output", tmp_path / "other")
        assert all(x.exists() for x in live)
    finally:
        victim.kill()
        victim.join()
    command("export", training.model, "--output", tmp_path / "out")
    assert set(tmp_path.iterdir()) == users | {tmp_path / "out", tmp_path / "other"}


def test_mistakes_get_one_message(training, tmp_path):
    scaled = write_model(tmp_path / "scaled", vision={"ls_init_value": 0.1})
    (tmp_path / "empty").mkdir()
    out = ["--output", tmp_path / "out"]
    for words, message in [
        ([training.model, "--output", tmp_path], "not empty"),
        ([tmp_path / "empty", *out], "no intact checkpoint"),
        ([scaled, *out, "--format", "transformers"], "vision_cfg.ls_init_value = 0.1"),
        (["tiny-audio", *out, "--format", "open_clip"], "Leave out --format"),
        ([training.model, "--output", training.data / "out"], "cannot write"),
    ]:
        with pytest.raises(UserError, match=message):
            command("export", *words)
    assert not (tmp_path / "out").exists()
