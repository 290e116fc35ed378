"""How data is read, ordered and augmented."""

from __future__ import annotations

from dataclasses import dataclass

from hvdclip.config.fields import MAX_SECONDS, REQUIRED, flag
from hvdclip.config.plugins import RegisteredNames, load_plugin


@dataclass(frozen=True, kw_only=True)
class ReadConfig:
    """How any dataset is read. Every command that reads data takes these."""

    dataset_type: str = flag(
        "auto",
        "The data's format, or your own as package.module:function; csv stands for any table.",
        choices=RegisteredNames("hvdclip.data.formats.registry:format_names"),
    )
    csv_separator: str | None = flag(
        None, "The character between the cells of a CSV or TSV table.", unset="detected"
    )
    csv_img_key: str | None = flag(
        None, "The table column that holds file paths.", unset="filepath"
    )
    csv_caption_key: str | None = flag(None, "The table column that holds captions.", unset="title")
    csv_label_key: str | None = flag(None, "The table column that holds labels.", unset="label")
    label_separator: str | None = flag(
        None,
        "The text that joins several labels in one table cell.",
        unset="one label, or a JSON list",
    )
    modality: str | None = flag(
        None,
        "The modality to read where the data holds several, or your own as "
        "package.module:function; video also reads folders of frames.",
        unset="detected, and the model's own before others",
        choices=RegisteredNames("hvdclip.data.modalities.registry:modality_names"),
        trajectory=True,
    )
    frames: int = flag(
        8, "Frames taken from a video for each view.", minimum=1, maximum=1024, trajectory=True
    )
    views: int = flag(
        1, "Views (sets of frames) of each video that evaluation averages.", minimum=1, maximum=64
    )
    max_bad_fraction: float = flag(
        0.05,
        "Exit 2 when more than this share of the samples is bad; train saves first.",
        minimum=0,
        maximum=1,
    )
    workers: int = flag(1, "Background data loaders for each worker.", minimum=0, maximum=1024)
    remote_cache_mb: int = flag(
        4096, "The most memory in which a worker holds parts of remote shards.", minimum=0
    )
    remote_timeout: float = flag(
        60.0,
        "Seconds of silence after which a remote read is tried again.",
        minimum=0.01,
        maximum=MAX_SECONDS,
    )

    def __post_init__(self) -> None:
        # Importing it registers it, which must come before a model is asked what it can read.
        for kind, name in [("format", self.dataset_type), ("modality", self.modality)]:
            if name and ":" in name:
                load_plugin(kind, name)


@dataclass(frozen=True, kw_only=True)
class TrainDataConfig:
    train_data: str = flag(
        REQUIRED, "The training data: a table, shards or a folder.", place="source"
    )
    train_num_samples: int | None = flag(
        None, "The number of samples in an epoch.", unset="all of them", minimum=1, trajectory=True
    )
    train_data_upsampling_factors: str | None = flag(
        None,
        "How often a pass over the data sees each dataset of `--train-data A::B`, such as 1::0.5.",
        unset="once each",
        trajectory=True,
    )
    shuffle_block: int | None = flag(
        None,
        "How many neighbouring samples the shuffle keeps close in time; 1 is a full shuffle.",
        unset="1 up to 2,097,152 samples, then 64",
        minimum=1,
        maximum=65536,
        trajectory=True,
    )
    aug_cfg: tuple[str, ...] = flag(
        (), "Data augmentation as KEY=VALUE, such as 'scale=(0.8, 1.0)'.", trajectory=True
    )
    allow_missing_files: bool = flag(
        False, "Continue a run without the data files that have gone since the run last saw them."
    )


@dataclass(frozen=True, kw_only=True)
class CheckConfig:
    data: str = flag(
        REQUIRED, "The data: a table, shards or a folder.", positional=True, place="source"
    )
    read: ReadConfig
    split: str | None = flag(
        None,
        "The split to check, where the data has several.",
        unset="the first",
        choices=["train", "val", "test"],
    )
    limit: int | None = flag(
        None, "Decode only this many samples, spread over the data.", unset="all", minimum=1
    )
    json: bool = flag(False, "Print the findings as JSON, with every bad sample.")
    preview: str | None = flag(None, "Draw a contact sheet, after augmentation, in this PNG file.")
    image_size: int = flag(
        224, "The side of an image in the --preview sheet, in pixels.", minimum=8, maximum=1024
    )
    aug_cfg: tuple[str, ...] = flag((), "The augmentation in the --preview sheet, as KEY=VALUE.")
