"""Settings of `hvdclip predict` and `hvdclip search`."""

from __future__ import annotations

from dataclasses import dataclass

from hvdclip.config.data import ReadConfig
from hvdclip.config.evaluation import SPLITS
from hvdclip.config.fields import REQUIRED, flag
from hvdclip.config.model import ComputeConfig, EncoderConfig, ModelOptions


@dataclass(frozen=True, kw_only=True)
class RecordedModel:
    """For a command whose input says which model made it."""

    model: str | None = flag(
        None,
        "Where the model that made the features is now, if it has been moved.",
        unset="where it was",
        place="source",
    )
    options: ModelOptions


@dataclass(frozen=True, kw_only=True)
class PredictCommand:
    head: str = flag(
        REQUIRED, "The result file of a probe, or the .head.safetensors beside it.", place="path"
    )
    data: str = flag(
        REQUIRED,
        "The samples to label: a table, shards, a folder, or saved features.",
        place="source",
    )
    output: str = flag(REQUIRED, "The CSV file to write.", place="path")
    split: str = flag("test", "The split to use, if the data has several.", choices=SPLITS)
    recorded: RecordedModel
    encoder: EncoderConfig
    reading: ReadConfig


@dataclass(frozen=True, kw_only=True)
class SearchCommand:
    folder: str = flag(REQUIRED, "A folder that embed wrote.", positional=True, place="path")
    query: str = flag(REQUIRED, "A text, or the path of a file.", positional=True, place="source")
    top: int = flag(10, "How many of the nearest samples to list.", minimum=1)
    captions: bool = flag(False, "Search the samples' captions instead of the samples.")
    json: bool = flag(False, "Print the matches as JSON.")
    recorded: RecordedModel
    compute: ComputeConfig
