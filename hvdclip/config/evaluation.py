"""Settings of `hvdclip eval`, `probe` and `embed`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from hvdclip.config.data import ReadConfig
from hvdclip.config.fields import MAX_FACTOR, MAX_SEED, REQUIRED, flag
from hvdclip.config.model import EncoderConfig, ModelConfig, ModelsConfig
from hvdclip.config.weights import WeightChoice
from hvdclip.errors import UserError

SPLITS = ["train", "val", "test"]


def _features(default: str | None, unset: str | None = None) -> Any:
    text = (
        "The features to use: pooled is the tower's output before the projection, and projected "
        "is the final unit vector."
    )
    return flag(default, text, choices=["pooled", "projected"], unset=unset)


def _labels_of(role: str) -> Any:
    text = f"The labels of saved features in --{role}-data: a .npy file, or text with one a line."
    return flag(None, text, unset="those saved with the features", place="path")


def _table_file() -> Any:
    return flag(None, "Also write the table, with every metric, to this CSV file.", place="path")


@dataclass(frozen=True, kw_only=True)
class DatasetConfig:
    """What every task takes."""

    reading: ReadConfig
    name: str | None = flag(None, "The dataset's name in the result.", unset="the dataset's path")
    language: str = flag("en", "The language to record in the result.")


@dataclass(frozen=True, kw_only=True)
class TaskConfig(DatasetConfig):
    data: str | None = flag(
        None, "The dataset to evaluate on: a table, shards or a folder.", unset="use --suite"
    )
    split: str = flag("test", "The split to use, if the data has several.", choices=SPLITS)
    classnames: str | None = flag(
        None,
        "A file with one class name on each line, after its id or in the order of the labels.",
        unset="the data's own, or ImageNet's",
    )
    templates: str | None = flag(
        None,
        "A file with one prompt template on each line, where {c} stands for the class or answer "
        "and {q} for the question.",
        unset="the data's own, or the 80 of the CLIP paper",
    )
    answers: str | None = flag(
        None,
        "A file with one candidate answer for --task vqa on each line.",
        unset="the data's most common answers",
    )
    top_answers: int = flag(
        3129,
        "How many of the data's most common answers are the candidates for --task vqa.",
        minimum=1,
    )
    beams: int = flag(
        1, "The beam width for generating captions; 1 is greedy decoding.", minimum=1, maximum=64
    )
    max_tokens: int = flag(30, "The most tokens in a generated caption.", minimum=1)
    matryoshka_dims: tuple[int, ...] = flag(
        (),
        "Also evaluate the first values of each vector, normalised again, at each of these widths.",
        minimum=1,
    )


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """CLAP's protocol."""

    loss: str | None = flag(
        None,
        "The loss of the probe's head.",
        choices=["bce", "ce", "mse"],
        unset="ce, or bce for multi-label data",
    )
    head: str | None = flag(
        None, "The architecture of the probe's head.", choices=["linear", "mlp"], unset="linear"
    )
    epochs: int | None = flag(
        None,
        "Epochs for which the probe's head is trained.",
        unset="10, or as many as make 2,000 steps",
        minimum=1,
    )
    lr: float | None = flag(
        None,
        "Adam's peak learning rate for the probe's head.",
        unset="0.003",
        minimum=0,
        maximum=MAX_FACTOR,
    )
    global_batch_size: int = flag(
        256, "The batch size for training the probe's head and for fine-tuning.", minimum=1
    )
    finetune_epochs: int = flag(
        0, "After the probe, fine-tune the tower with the head for this many epochs.", minimum=0
    )
    finetune_lr: float = flag(
        2e-5, "Adam's peak learning rate in fine-tuning.", minimum=0, maximum=MAX_FACTOR
    )


@dataclass(frozen=True, kw_only=True)
class ProbeConfig(DatasetConfig):
    train_data: str = flag(
        REQUIRED,
        "Labelled data to fit the probe on, or saved features: an embed folder, or a .npy or .npz "
        "file.",
        place="source",
    )
    test_data: str | None = flag(
        None, "Labelled data to test the probe on.", unset="use --folds", place="source"
    )
    folds: str | None = flag(
        None,
        "Test on each fold of --train-data in turn. It names the table's column of folds or, for "
        "saved features, a file with each row's fold.",
        unset="without --test-data, the column fold",
        place="source",
    )
    val_data: str | None = flag(
        None, "Labelled data to tune the probe on.", unset="a fifth of each class of --train-data"
    )
    train_labels: str | None = _labels_of("train")
    test_labels: str | None = _labels_of("test")
    val_labels: str | None = _labels_of("val")
    protocol: str | None = flag(
        None,
        "How to fit the probe: clip is logistic regression with a search for the L2 strength, and "
        "head trains a classification head with Adam.",
        choices=["clip", "head"],
        unset="clip, or head for multi-label data or with a flag such as --head",
    )
    features: str | None = _features(None, "pooled, or those that were saved")
    strength: float | None = flag(
        None,
        "The L2 strength of the probe's logistic regression, which is scikit-learn's 1/C.",
        unset="found by a search",
        minimum=1e-12,
    )
    shots: tuple[str, ...] = flag(
        (),
        "Fit the probe on only this many samples of each class. Several, such as 1 4 16 all, give "
        "a result each.",
        unset="all",
    )
    seeds: tuple[int, ...] = flag(
        (0,),
        "Repeat the probe with each of these seeds, and average the results.",
        minimum=0,
        maximum=MAX_SEED,
    )
    knn: int = flag(
        20,
        "The number of neighbours in the k-NN score; 0 leaves it out.",
        minimum=0,
        maximum=10_000,
    )
    adam: HeadConfig

    @property
    def shot_counts(self) -> list[int | None]:
        """None stands for all samples."""
        counts = (None if x == "all" else int(float(x)) for x in self.shots or ("all",))
        return list(dict.fromkeys(counts))

    def __post_init__(self) -> None:
        for word in self.shots:
            if not re.fullmatch(r"all|\+?0*[1-9][0-9]{0,17}(\.0*|e\+?0?[0-9])?", word):
                raise UserError(
                    f"--shots is {word[:50]!r}, but needs a whole number, at least 1, or all."
                )
        if self.folds and self.test_data:
            raise UserError("--folds tests on parts of --train-data. Leave out it or --test-data.")
        if self.adam.finetune_epochs and not self.test_data:
            raise UserError("--finetune-epochs takes no folds. Give --test-data.")
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise UserError("--seeds needs one or more different numbers, such as 0 1 2.")
        if self.adam.finetune_epochs and len(self.seeds) > 1:
            raise UserError("--finetune-epochs takes one seed. Run a job for each of --seeds.")


@dataclass(frozen=True, kw_only=True)
class EvalCommand:
    models: ModelsConfig
    encoder: EncoderConfig
    task: str | None = flag(
        None,
        "The task: zeroshot, retrieval, sts, vqa, caption, or your own as package.module:function.",
        unset="use --suite",
    )
    suite: str | None = flag(
        None, "A YAML file that lists tasks to run in one job.", unset="use --task"
    )
    output: str | None = flag(
        None, "The JSON file to write the results to.", unset="only print the table", place="path"
    )
    csv: str | None = _table_file()
    settings: TaskConfig

    def __post_init__(self) -> None:
        single = [self.task, self.settings.data]
        if any(single) if self.suite else not all(single):
            raise UserError("give either --task and --data, or --suite.")


@dataclass(frozen=True, kw_only=True)
class ProbeCommand:
    models: ModelsConfig
    encoder: EncoderConfig
    settings: ProbeConfig
    output: str | None = flag(
        None,
        "The JSON file to write the results to. The probe's head is saved in the same folder.",
        unset="only print the table",
        place="path",
    )
    csv: str | None = _table_file()


@dataclass(frozen=True, kw_only=True)
class EmbedCommand:
    model: ModelConfig
    weights: WeightChoice
    encoder: EncoderConfig
    data: str = flag(REQUIRED, "The dataset to embed: a table, shards or a folder.", place="source")
    output: str = flag(REQUIRED, "The folder to write the features to.", place="path")
    split: str | None = flag(
        None, "The split to use, if the data has several.", choices=SPLITS, unset="the first split"
    )
    features: str = _features("projected")
    captions: bool = flag(True, "Also embed the captions, if the data has any.")
    reading: ReadConfig
