"""How data is read, ordered and augmented."""

from __future__ import annotations

from dataclasses import dataclass

from hvdclip.config.fields import REQUIRED, flag


@dataclass(frozen=True, kw_only=True)
class ReadConfig:
    """How any data set is read. Every command that reads data takes these."""

    dataset_type: str = flag(
        "auto", "The data's layout; auto detects it.", choices=["auto", "csv", "webdataset"]
    )
    csv_separator: str | None = flag(None, "A table's separator.", unset="detected")
    csv_img_key: str | None = flag(None, "The column of file paths.", unset="filepath")
    csv_caption_key: str | None = flag(None, "The column of captions.", unset="title")
    workers: int = flag(1, "Background loaders for each worker.", minimum=0)


@dataclass(frozen=True, kw_only=True)
class TrainDataConfig:
    train_data: str = flag(REQUIRED, "The training data: a table, shards or a folder.")
    train_num_samples: int | None = flag(
        None, "Samples in an epoch.", unset="all of them", minimum=1, trajectory=True
    )
    aug_cfg: tuple[str, ...] = flag(
        (), "Augmentation as KEY=VALUE, such as 'scale=(0.8, 1.0)'.", trajectory=True
    )
    max_bad_fraction: float = flag(
        0.05, "Save and stop when more than this share of samples is bad.", minimum=0, maximum=1
    )
