"""Small random models of transformers' own classes, saved as a user would find them, and sounds."""

import json
import shutil
import string

import numpy as np
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from hvdclip.cli.main import main
from tests.data.files import sound, write_tar
from tests.datasets import write_model

PITCHES = {"low": 200, "middle": 900, "high": 3000}
_LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
_TEXT = _LAYERS | {"num_hidden_layers": 2, "max_position_embeddings": 40}
_VISION = _LAYERS | {"num_hidden_layers": 2, "image_size": 16, "patch_size": 8}
_SQUARE = {"height": 16, "width": 16}


def bert_tokenizer():
    letters = [*string.ascii_lowercase, *string.digits, *",.狗猫"]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{x}" for x in letters)]
    return transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)})


def _clip():
    letters = list(bytes_to_unicode().values())
    words = [*letters, *(f"{x}</w>" for x in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer({word: at for at, word in enumerate(words)}, [])
    text = _TEXT | {"vocab_size": 514, "bos_token_id": 512, "eos_token_id": 513}
    config = transformers.CLIPConfig(text_config=text, vision_config=_VISION, projection_dim=12)
    pictures = transformers.CLIPImageProcessor(size={"shortest_edge": 19}, crop_size=_SQUARE)
    return transformers.CLIPModel(config), transformers.CLIPProcessor(pictures, tokenizer)


def _siglip():
    config = transformers.SiglipConfig(
        text_config=_TEXT | {"vocab_size": 99}, vision_config=_VISION
    )
    pictures = transformers.SiglipImageProcessor(size=_SQUARE)
    return transformers.SiglipModel(config), transformers.SiglipProcessor(
        pictures, bert_tokenizer()
    )


def _chinese_clip():
    config = transformers.ChineseCLIPConfig(
        text_config=_TEXT | {"vocab_size": 99}, vision_config=_VISION, projection_dim=12
    )
    pictures = transformers.ChineseCLIPImageProcessor(size=_SQUARE, do_center_crop=False)
    processor = transformers.ChineseCLIPProcessor(pictures, bert_tokenizer())
    return transformers.ChineseCLIPModel(config), processor


def _clap(fused=False):
    """It reads 1 s at 48 kHz."""
    words = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *bytes_to_unicode().values()]
    tokenizer = transformers.RobertaTokenizer({word: at for at, word in enumerate(words)}, [])
    audio = {
        **{"spec_size": 64, "num_mel_bins": 32, "window_size": 4, "enable_fusion": fused},
        **{"depths": [1, 2], "num_attention_heads": [1, 2], "drop_path_rate": 0.1},
        **{"patch_embeds_hidden_size": 8, "hidden_size": 16},
    }
    config = transformers.ClapConfig(
        text_config=_TEXT | {"vocab_size": len(words)}, audio_config=audio, projection_dim=12
    )
    sounds = transformers.ClapFeatureExtractor(feature_size=32, max_length_s=1)
    return transformers.ClapModel(config), transformers.ClapProcessor(sounds, tokenizer)


def _text(model_type, **settings):
    config = transformers.AutoConfig.for_model(model_type, vocab_size=99, **settings)
    return transformers.AutoModel.from_config(config), bert_tokenizer()


_MAKERS = {
    "clip": _clip,
    "siglip": _siglip,
    "chinese_clip": _chinese_clip,
    "clap": _clap,
    "clap-fused": lambda: _clap(fused=True),
    "bert": lambda: _text("bert", **_TEXT),
    "distilbert": lambda: _text("distilbert", dim=16, hidden_dim=24, n_layers=2, n_heads=2),
    "t5": lambda: _text("t5", d_model=16, d_ff=24, d_kv=8, num_layers=2, num_heads=2),
    "gpt2": lambda: _text("gpt2", n_embd=16, n_layer=2, n_head=2, n_positions=40),
}


def write_folder(folder, kind):
    torch.manual_seed(0)
    network, processor = _MAKERS[kind]()
    # At transformers' own scale, a small model gives nearly one vector for every input.
    for name, parameter in network.named_parameters():
        if parameter.ndim > 1 and "embedding" not in name:
            torch.nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def write_sounds(folder, count=48):
    """CLAP shards of three pitches, in noise, with captions and tags."""
    random, members = np.random.default_rng(0), []
    for number in range(count):
        name, pitch = list(PITCHES.items())[number % 3]
        rate, is_noisy = (8000, 16_000, 44_100)[number // 3 % 3], number % 2
        time = np.arange(int(rate * random.uniform(0.4, 1.4))) / rate
        waveform = 0.3 * np.sin(2 * np.pi * pitch * time)
        waveform += random.normal(0, 0.1 if is_noisy else 0.001, len(time))
        notes = {"text": [f"a {name} tone", name], "tag": [name] + ["noise"] * is_noisy}
        members += [(f"{number}.flac", sound(waveform, rate, "FLAC"))]
        members += [(f"{number}.json", json.dumps(notes))]
    write_tar(folder / "train/0.tar", members[: count * 3 // 2])
    write_tar(folder / "test/0.tar", members[count * 3 // 2 :])
    return folder


def write_open_clip_with_bert(folder, bert):
    """Its text tower is the subfolder `bert`."""
    text = str(shutil.copytree(bert, folder / "bert"))
    bert_tokenizer().save_pretrained(folder)
    return write_model(folder, text={"hf_model_name": text, "hf_tokenizer_name": text})


def command(*words):
    assert main([str(word) for word in words]) == 0


def train_words(model, data, run, *more):
    """Two steps, unless `more` says otherwise."""
    usual = ["--steps", 2, "--warmup", 0, "--lr", 1e-3, "--global-batch-size", 8]
    place = ["--logs", run.parent, "--name", run.name, "--save-frequency", 0, "--report-to", "none"]
    return ["train", "--model", model, "--train-data", data, *usual, *place, *more]


def train(model, data, run, *more):
    command(*train_words(model, data, run, *more))
    return run
