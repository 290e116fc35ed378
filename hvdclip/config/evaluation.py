"""Settings of `hvdclip eval`, `probe` and `embed`, and of evaluation during training."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hvdclip.config.data import ReadConfig
from hvdclip.config.fields import MAX_FACTOR, MAX_SEED, REQUIRED, flag
from hvdclip.config.model import ComputeConfig, ModelConfig
from hvdclip.errors import UserError

_SPLITS = ["train", "val", "test"]


def _features(default: str) -> Any:
    text = "pooled is the tower's output before its projection; projected is the unit vector."
    return flag(default, text, choices=["pooled", "projected"])


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    model: ModelConfig
    compute: ComputeConfig
    batch_size: int = flag(64, "The most samples that a worker encodes at once.", minimum=1)
    feature_cache_gb: float = flag(
        20.0, "The most disk space for cached features; 0 turns the cache off.", minimum=0
    )


@dataclass(frozen=True, kw_only=True)
class DatasetConfig:
    """What every task takes."""

    reading: ReadConfig
    name: str | None = flag(None, "The dataset's name in the result.", unset="its path")
    language: str = flag("en", "The language to record in the result.")


@dataclass(frozen=True, kw_only=True)
class TaskConfig(DatasetConfig):
    data: str | None = flag(None, "The data: a table, shards or a folder.", unset="use --suite")
    split: str = flag("test", "Which split, where the data has several.", choices=_SPLITS)
    classnames: str | None = flag(
        None, "A file of class names, one a line, by label.", unset="the data's own, or ImageNet's"
    )
    templates: str | None = flag(
        None,
        "A file of prompts, one a line, with {c} for the class or answer and {q} for a question.",
        unset="the data's own, or the 80 of the CLIP paper",
    )
    answers: str | None = flag(
        None, "A file of vqa's candidate answers, one a line.", unset="the data's commonest"
    )
    top_answers: int = flag(3129, "How many of the commonest answers to take.", minimum=1)
    beams: int = flag(1, "Beams in the search for a caption; 1 is greedy.", minimum=1, maximum=64)
    max_tokens: int = flag(30, "The most tokens in a caption.", minimum=1)


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """CLAP's protocol."""

    loss: str | None = flag(
        None,
        "The head's loss.",
        choices=["bce", "ce", "mse"],
        unset="ce, or bce for multi-label data",
    )
    head: str | None = flag(None, "The head's shape.", choices=["linear", "mlp"], unset="linear")
    epochs: int | None = flag(
        None, "Epochs of the head.", unset="10, or as many as make 2,000 steps", minimum=1
    )
    lr: float | None = flag(
        None, "Adam's peak rate for the head.", unset="0.003", minimum=0, maximum=MAX_FACTOR
    )
    global_batch_size: int = flag(256, "Samples in a step of the head or the tower.", minimum=1)
    finetune_epochs: int = flag(
        0, "Then train the tower with the head for this many epochs.", minimum=0
    )
    finetune_lr: float = flag(
        2e-5, "Adam's peak rate in those epochs.", minimum=0, maximum=MAX_FACTOR
    )


@dataclass(frozen=True, kw_only=True)
class ProbeConfig(DatasetConfig):
    train_data: str = flag(REQUIRED, "Labelled data to fit on.", place="source")
    test_data: str = flag(REQUIRED, "Labelled data to report on.", place="source")
    val_data: str | None = flag(
        None, "Labelled data to tune on.", unset="a fifth of each class of --train-data"
    )
    protocol: str | None = flag(
        None,
        "clip is logistic regression with a sweep of its strength; head is trained by Adam.",
        choices=["clip", "head"],
        unset="clip, or head for multi-label data or with a head's flag",
    )
    features: str = _features("pooled")
    strength: float | None = flag(
        None, "Fix the L2 strength, scikit-learn's 1/C.", unset="swept", minimum=1e-12
    )
    shots: int | None = flag(None, "Fit on this many samples a class.", unset="all", minimum=1)
    seeds: tuple[int, ...] = flag(
        (0,), "Repeat with each of these seeds, and average.", minimum=0, maximum=MAX_SEED
    )
    adam: HeadConfig

    def __post_init__(self) -> None:
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise UserError("--seeds needs one or more different numbers, such as 0 1 2.")
        if self.adam.finetune_epochs and len(self.seeds) > 1:
            raise UserError("--finetune-epochs takes one seed. Run a job for each of --seeds.")


@dataclass(frozen=True, kw_only=True)
class EvalCommand:
    encoder: EncoderConfig
    task: str | None = flag(
        None,
        "zeroshot, retrieval, sts, vqa, caption, or your own as package.module:function.",
        unset="use --suite",
    )
    suite: str | None = flag(None, "A YAML list of tasks to run in one job.", unset="use --task")
    output: str | None = flag(
        None, "The JSON file to write.", unset="only print the table", place="path"
    )
    settings: TaskConfig

    def __post_init__(self) -> None:
        single = [self.task, self.settings.data]
        if any(single) if self.suite else not all(single):
            raise UserError("give either --task and --data, or --suite.")


@dataclass(frozen=True, kw_only=True)
class ProbeCommand:
    encoder: EncoderConfig
    settings: ProbeConfig
    output: str | None = flag(
        None,
        "The JSON file to write; the head is saved beside it.",
        unset="only print the table",
        place="path",
    )


@dataclass(frozen=True, kw_only=True)
class EmbedCommand:
    encoder: EncoderConfig
    data: str = flag(REQUIRED, "The data: a table, shards or a folder.", place="source")
    output: str = flag(REQUIRED, "The folder to write.", place="path")
    split: str | None = flag(
        None, "Which split, where the data has several.", choices=_SPLITS, unset="the first"
    )
    features: str = _features("projected")
    captions: bool = flag(True, "Embed the captions too, where the data has them.")
    reading: ReadConfig


@dataclass(frozen=True, kw_only=True)
class ValidationConfig:
    """Evaluation during training. Each kind that is on also runs after the last step."""

    val_data: str | None = flag(None, "Held-out pairs for the loss and retrieval.")
    val_frequency: int = flag(1, "Epochs between runs on --val-data; 0 for none.", minimum=0)
    zeroshot_data: str | None = flag(
        None, "Labelled data for zero-shot classification.", aliases=["--imagenet-val"]
    )
    zeroshot_frequency: int = flag(1, "Epochs between zero-shot runs; 0 for none.", minimum=0)
    classnames: str | None = flag(
        None, "A file of its class names, one a line.", unset="the data's own, or ImageNet's"
    )
    templates: str | None = flag(
        None, "A file of its prompts, with {c}.", unset="the data's own, or the CLIP paper's"
    )
    probe_train_data: str | None = flag(None, "Labelled data to fit a linear probe on.")
    probe_test_data: str | None = flag(
        None, "Labelled data to test it on.", unset="the held-out split of --probe-train-data"
    )
    probe_shots: int | None = flag(
        None, "Fit the probe on this many samples a class.", unset="all", minimum=1
    )
    probe_frequency: int = flag(1, "Epochs between probes; 0 for none.", minimum=0)
    eval_by_steps: bool = flag(False, "Count these three frequencies in steps, not epochs.")
    eval_batch_size: int = flag(
        256, "Samples encoded at once in evaluation, and in a batch of val_loss.", minimum=1
    )

    def __post_init__(self) -> None:
        if self.probe_test_data and not self.probe_train_data:
            raise UserError("--probe-test-data needs --probe-train-data to fit the probe on.")
