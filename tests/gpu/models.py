"""One small model of each kind, with data that has both captions and labels."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from random import Random

from tests.datasets import write_model
from tests.evaluation.labelled import rows_of, write_data, write_table
from tests.jobs import require
from tests.models.folders import write_folder, write_open_clip_with_bert, write_sounds
from tests.multitask.corpus import write_coca, write_corpus
from tests.text.encoders import sentence, write_encoder, write_tables
from tests.training.test_step import RESNET


@dataclass
class Case:
    model: str
    pairs: Path
    labelled: Path
    held_out: Path
    flags: str = ""
    """For training alone."""
    reading: str = ""
    task: str = "retrieval"
    probe: str = "--protocol head --epochs 2 --finetune-epochs 1"


class Cases:
    def __init__(self, folder):
        self._folder = folder

    @functools.cached_property
    def _images(self):
        write_data(self._folder)
        return self._splits("images", rows_of(self._folder / "train.csv"))

    @functools.cached_property
    def _sounds(self):
        folder = write_sounds(self._folder / "sounds", count=24)
        return folder / "train", folder / "train", folder / "test"

    def _splits(self, name, rows):
        """Pairs, and labelled samples to fit and to test on."""
        train = write_table(self._folder / f"{name}-train.csv", rows[:15])
        return train, train, write_table(self._folder / f"{name}-test.csv", rows[:1] + rows[15:21])

    def _hf(self, kind):
        """Without dropout, whose random numbers differ between devices."""
        config = write_folder(self._folder / kind, kind) / "config.json"
        config.write_text(re.sub(r'("\w*drop\w*": )[\d.]+', r"\g<1>0.0", config.read_text()))
        return config.parent

    def vit(self):
        return Case(write_model(self._folder / "vit"), *self._images, task="zeroshot")

    def vit_siglip(self):
        flags = "--siglip --grad-checkpointing"
        return Case(write_model(self._folder / "vit"), *self._images, flags, probe="--strength 1")

    def resnet(self):
        return Case(write_model(self._folder / "resnet", RESNET), *self._images)

    def coca(self):
        return Case(write_coca(self._folder / "coca"), *self._images)

    def video(self):
        require("av")
        (folder := self._folder / "corpus").mkdir()
        videos = self._splits("videos", rows_of(write_corpus(folder) / "videos.csv"))
        return Case(write_model(self._folder / "vit"), *videos, reading="--frames 2")

    def vit_bert(self):
        model = write_open_clip_with_bert(self._folder / "vit_bert", self._hf("bert"))
        return Case(model, *self._images)

    def hf_clip(self):
        return Case(f"hf:{self._hf('clip')}", *self._images)

    def hf_siglip(self):
        return Case(f"hf:{self._hf('siglip')}", *self._images, "--siglip")

    def hf_chinese_clip(self):
        return Case(f"hf:{self._hf('chinese_clip')}", *self._images)

    def timm_t5(self):
        return Case(f"timm:test_vit+hf:{self._hf('t5')}", *self._images)

    def clap(self):
        flags = "--mlp-loss --kappa 0.5"
        return Case(f"hf:{self._hf('clap')}", *self._sounds, flags)

    def tiny_audio(self):
        return Case("tiny-audio", *self._sounds)

    def text(self):
        folder, random = self._folder / "text", Random(0)
        model = write_encoder(folder, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        rows = [["text", "label"], *([sentence(random), "abc"[n % 3]] for n in range(20))]
        labelled = [write_table(folder / f"{n}.csv", rows[:1] + rows[n::2]) for n in (1, 2)]
        data = write_tables(self._folder, 18)["ragged"], *labelled
        return Case(f"hf:{model}", *data, "--hard-negatives 2 --mask-duplicates")


KINDS = [name for name in vars(Cases) if not name.startswith("_")]
