"""How data is read, ordered and augmented."""

from __future__ import annotations

import codecs
from dataclasses import dataclass

from hvdclip.config.columns import parse_columns
from hvdclip.config.fields import MAX_SECONDS, REQUIRED, flag
from hvdclip.config.plugins import RegisteredNames, load_plugin
from hvdclip.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ReadConfig:
    """How any dataset is read. Every command that reads data takes these."""

    dataset_type: str = flag(
        "auto",
        "The format of the data: auto, csv (any table), webdataset, folder, a layout such as coco, "
        "a plugin's format, or your own as package.module:function.",
        choices=RegisteredNames("hvdclip.data.formats.registry:format_names"),
    )
    columns: tuple[str, ...] = flag(
        (),
        "The table columns to read, as ROLE=NAME, such as file=photo caption=alt. The roles are "
        "file, caption, label, anchor, positive, negative, score, split and id. NAME may be a "
        "column's number, or empty for no column.",
    )
    media_root: str | None = flag(
        None,
        "The folder or zip file that holds, at any depth, the files that a table names.",
        unset="searched for near the table",
        place="source",
    )
    encoding: str | None = flag(
        None,
        "The encoding of the data's tables and caption files, such as gbk or cp1251.",
        unset="Unicode or Windows-1252, detected",
    )
    csv_separator: str | None = flag(
        None, "The character between the cells of a CSV or TSV table.", unset="detected"
    )
    csv_quotes: str | None = flag(
        None,
        "What a double quote is in a CSV or TSV table: csv if it encloses a cell, and text if it "
        "is always part of the text.",
        unset="detected",
        choices=["csv", "text"],
    )
    csv_img_key: str | None = flag(
        None, "open_clip's spelling of `--columns file=NAME`.", unset="detected"
    )
    csv_caption_key: str | None = flag(
        None, "open_clip's spelling of `--columns caption=NAME`.", unset="detected"
    )
    csv_label_key: str | None = flag(
        None, "Another spelling of `--columns label=NAME`.", unset="detected"
    )
    label_separator: str | None = flag(
        None,
        "The text that joins several labels in one table cell.",
        unset="one label, or a JSON list",
    )
    modality: str | None = flag(
        None,
        "The modality to read if the data holds several: image, audio, video (also for folders of "
        "frames), text, a plugin's modality, or your own as package.module:function.",
        unset="detected, preferring the model's modality",
        choices=RegisteredNames("hvdclip.data.modalities.registry:modality_names"),
        trajectory=True,
    )
    frames: int = flag(
        8,
        "The number of frames sampled from a video for each view.",
        minimum=1,
        maximum=1024,
        trajectory=True,
    )
    views: int = flag(
        1,
        "The number of views (sets of frames) that evaluation averages for each video.",
        minimum=1,
        maximum=64,
    )
    max_bad_fraction: float = flag(
        0.05,
        "Stop with exit code 2 if more than this fraction of the samples cannot be used. "
        "Training saves a checkpoint first.",
        minimum=0,
        maximum=1,
    )
    workers: int | None = flag(
        None,
        "The number of loader processes in each worker; with 0 the worker loads the data itself.",
        unset="from 1 to 16: the worker's cores less one on a GPU, and a quarter of them on a CPU; "
        "1 for a dataset of your own",
        minimum=0,
        maximum=1024,
    )
    remote_cache_mb: int = flag(
        4096, "The most memory, in MB, in which each worker caches remote shards.", minimum=0
    )
    remote_timeout: float = flag(
        60.0,
        "Seconds without an answer after which a remote read is retried.",
        minimum=0.01,
        maximum=MAX_SECONDS,
    )

    def __post_init__(self) -> None:
        # Importing it registers it, which must come before a model is asked what it can read.
        for kind, name in [("format", self.dataset_type), ("modality", self.modality)]:
            if name and ":" in name:
                load_plugin(kind, name)
        self.roles()
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except (LookupError, UnicodeError):
            raise UserError(
                f"--encoding is {self.encoding!r}, but needs a name that Python knows, such as "
                "utf-8, gbk, shift_jis or cp1251."
            ) from None

    def roles(self) -> dict[str, tuple[str, ...]]:
        """The columns that the user has given each role, by any of the flags for that."""
        keys = {"file": self.csv_img_key, "caption": self.csv_caption_key}
        keys["label"] = self.csv_label_key
        words = [f"{role}={name}" for role, name in keys.items() if name]
        return parse_columns([*self.columns, *words])


@dataclass(frozen=True, kw_only=True)
class TrainDataConfig:
    train_data: str = flag(
        REQUIRED,
        "The training data: a table, shards, a folder, or your own as package.module:name.",
        place="source",
    )
    train_num_samples: int | None = flag(
        None,
        "The number of samples in an epoch.",
        unset="the dataset's size",
        minimum=1,
        trajectory=True,
    )
    train_data_upsampling_factors: str | None = flag(
        None,
        "How many times each dataset of `--train-data A::B` appears in one pass over the data, "
        "such as 1::0.5.",
        unset="once each",
        trajectory=True,
    )
    single_source_batches: bool = flag(
        False,
        "Take each global batch from one dataset of `--train-data A::B` alone.",
        trajectory=True,
    )
    source_query_prompts: str | None = flag(
        None,
        "The query prompt for training on each dataset of `--train-data A::B`, joined by `::`.",
        unset="--query-prompt for all",
        trajectory=True,
    )
    source_document_prompts: str | None = flag(
        None,
        "The document prompt for training on each dataset of `--train-data A::B`, joined by `::`.",
        unset="--document-prompt for all",
        trajectory=True,
    )
    shuffle_block: int | None = flag(
        None,
        "Shuffle the data in blocks of this many neighbouring samples; 1 is a full shuffle.",
        unset="1 up to 2,097,152 samples, then 64",
        minimum=1,
        maximum=65536,
        trajectory=True,
    )
    aug_cfg: tuple[str, ...] = flag(
        (), "Data augmentation as KEY=VALUE, such as 'scale=(0.8, 1.0)'.", trajectory=True
    )
    image_resize: str = flag(
        "torch",
        "The library that scales the random crops of images and video frames. torch is about four "
        "times as fast as pillow, and gives nearly the same pixels.",
        choices=["torch", "pillow"],
        trajectory=True,
    )
    allow_missing_files: bool = flag(
        False,
        "Continue a run even if data files have been removed, and treat those as bad samples.",
    )
