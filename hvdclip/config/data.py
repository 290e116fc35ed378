"""How data is read, ordered and augmented."""

from __future__ import annotations

from dataclasses import dataclass

from hvdclip.config.fields import MAX_SECONDS, REQUIRED, flag


@dataclass(frozen=True, kw_only=True)
class ReadConfig:
    """How any dataset is read. Every command that reads data takes these."""

    dataset_type: str = flag(
        "auto",
        "The data's layout; auto detects it, and csv stands for any table.",
        choices=["auto", "csv", "webdataset", "folder"],
    )
    csv_separator: str | None = flag(None, "A table's separator.", unset="detected")
    csv_img_key: str | None = flag(None, "The column of file paths.", unset="filepath")
    csv_caption_key: str | None = flag(None, "The column of captions.", unset="title")
    csv_label_key: str | None = flag(None, "The column of labels.", unset="label")
    label_separator: str | None = flag(
        None, "What joins several labels in one cell.", unset="one label, or a JSON list"
    )
    modality: str | None = flag(
        None,
        "What to read where the data holds several kinds; video for folders of frames.",
        unset="detected, and the model's own before others",
        choices=["image", "audio", "video", "text"],
        trajectory=True,
    )
    frames: int = flag(8, "Frames in a view of a video.", minimum=1, maximum=1024, trajectory=True)
    views: int = flag(1, "Views of a video in evaluation.", minimum=1, maximum=64)
    max_bad_fraction: float = flag(
        0.05,
        "Exit 2 when more than this share of the samples is bad; train saves first.",
        minimum=0,
        maximum=1,
    )
    workers: int = flag(1, "Background loaders for each worker.", minimum=0, maximum=1024)
    remote_cache_mb: int = flag(
        4096, "The most memory in which a worker holds parts of remote shards.", minimum=0
    )
    remote_timeout: float = flag(
        60.0,
        "Seconds of silence after which a remote read is tried again.",
        minimum=0.01,
        maximum=MAX_SECONDS,
    )


@dataclass(frozen=True, kw_only=True)
class TrainDataConfig:
    train_data: str = flag(
        REQUIRED, "The training data: a table, shards or a folder.", place="source"
    )
    train_num_samples: int | None = flag(
        None, "Samples in an epoch.", unset="all of them", minimum=1, trajectory=True
    )
    train_data_upsampling_factors: str | None = flag(
        None,
        "How often each source of `A::B` is seen in a pass over the data, such as 1::0.5.",
        unset="once each",
        trajectory=True,
    )
    shuffle_block: int | None = flag(
        None,
        "Neighbouring samples that are used close together in time; 1 is a full shuffle.",
        unset="1 up to 2,097,152 samples, then 64",
        minimum=1,
        maximum=65536,
        trajectory=True,
    )
    aug_cfg: tuple[str, ...] = flag(
        (), "Augmentation as KEY=VALUE, such as 'scale=(0.8, 1.0)'.", trajectory=True
    )
    allow_missing_files: bool = flag(
        False, "Continue without the files that have gone since the run last saw them."
    )


@dataclass(frozen=True, kw_only=True)
class CheckConfig:
    data: str = flag(REQUIRED, "A table, shards or a folder.", positional=True, place="source")
    read: ReadConfig
    split: str | None = flag(
        None, "Which split of a folder.", unset="the first", choices=["train", "val", "test"]
    )
    limit: int | None = flag(
        None, "Decode only so many samples, spread over the data.", unset="all", minimum=1
    )
    json: bool = flag(False, "Print the findings as JSON, with every bad sample.")
    preview: str | None = flag(None, "Draw a contact sheet, after augmentation, in this PNG file.")
    image_size: int = flag(224, "The side of an image in the sheet.", minimum=8, maximum=1024)
    aug_cfg: tuple[str, ...] = flag((), "The sheet's augmentation, as for `hvdclip train`.")
