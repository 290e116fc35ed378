"""The flags that `--amend` can change."""

SCHEDULE_FLAGS = (
    "lr",
    "warmup",
    "lr_scheduler",
    "lr_cycles",
    "epochs_cooldown",
    "lr_cooldown_end",
    "lr_cooldown_power",
)
ORDER_FLAGS = ("train_num_samples", "train_data_upsampling_factors", "shuffle_block")
# A run's identity holds the fingerprint of what these select, and not their values.
SOURCE_FLAGS = (
    "train_data",
    "dataset_type",
    "columns",
    "media_root",
    "encoding",
    "csv_separator",
    "csv_quotes",
    "csv_img_key",
    "csv_caption_key",
    "csv_label_key",
    "label_separator",
    "classnames",
    "templates",
)
AMENDABLE_FLAGS = (*SCHEDULE_FLAGS, "steps", "epochs", *ORDER_FLAGS, *SOURCE_FLAGS)
