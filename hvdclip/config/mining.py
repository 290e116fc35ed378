"""Settings of `hvdclip mine`."""

from __future__ import annotations

from dataclasses import dataclass

from hvdclip.config.data import ReadConfig
from hvdclip.config.evaluation import SPLITS
from hvdclip.config.fields import MAX_SEED, REQUIRED, flag
from hvdclip.config.model import EncoderConfig, ModelConfig
from hvdclip.config.weights import WeightChoice
from hvdclip.errors import UserError


@dataclass(frozen=True, kw_only=True)
class SelectionConfig:
    """Which of an anchor's nearest documents become its negatives. The names and their meanings
    are those of sentence-transformers' `mine_hard_negatives`."""

    negatives: int = flag(3, "The hard negatives to find for each anchor.", minimum=1, maximum=4096)
    range_min: int = flag(
        0, "Skip this many of the nearest candidates that pass the margins.", minimum=0
    )
    range_max: int | None = flag(
        None,
        "Take negatives from no more than this many of the nearest candidates.",
        unset="just enough, or about ten times --negatives with a margin or --max-score",
        minimum=1,
    )
    absolute_margin: float | None = flag(
        None,
        "A negative's cosine must be at least this far below the positive's.",
        minimum=0,
        maximum=2,
    )
    relative_margin: float | None = flag(
        None,
        "A negative's cosine must be at least this fraction below the positive's, such as 0.05.",
        minimum=0,
        maximum=1,
    )
    max_score: float | None = flag(None, "The highest cosine of a negative.", minimum=0, maximum=1)
    min_score: float | None = flag(None, "The lowest cosine of a negative.", minimum=0, maximum=1)
    sampling: str = flag(
        "top",
        "Whether to take the nearest candidates of the range, or random ones.",
        choices=["top", "random"],
    )
    seed: int | None = flag(
        None, "The seed of --sampling random.", unset="0", minimum=0, maximum=MAX_SEED
    )

    def __post_init__(self) -> None:
        if self.range_max is not None and self.range_max < self.range_min + self.negatives:
            raise UserError(
                f"--negatives {self.negatives} do not fit between --range-min {self.range_min} and "
                f"--range-max {self.range_max}. Raise --range-max."
            )
        if self.max_score is not None and (self.min_score or 0) > self.max_score:
            raise UserError("--min-score is above --max-score. Lower it.")
        if self.sampling == "random" and self.range_max is None:
            raise UserError("--sampling random needs a range to draw from. Give --range-max.")
        if self.sampling != "random" and self.seed is not None:
            raise UserError("--seed is for --sampling random. Add that, or leave it out.")


@dataclass(frozen=True, kw_only=True)
class MineCommand:
    model: ModelConfig
    weights: WeightChoice
    encoder: EncoderConfig
    data: str = flag(
        REQUIRED,
        "The pairs to find negatives for: a table of texts, or a folder in BEIR's layout.",
        place="source",
    )
    output: str = flag(REQUIRED, "The .jsonl file to write.", place="path")
    split: str = flag("train", "The split to use, if the data has several.", choices=SPLITS)
    corpus: str | None = flag(
        None,
        "More texts to take negatives from, beside the data's positives.",
        unset="none, or the corpus of a BEIR folder",
        place="source",
    )
    corpus_columns: tuple[str, ...] = flag(
        (), "Like --columns, for --corpus, where anchor=NAME names a column of documents."
    )
    selection: SelectionConfig
    reading: ReadConfig

    def __post_init__(self) -> None:
        if not self.output.lower().endswith(".jsonl"):
            raise UserError("--output will hold JSON lines. End its name with .jsonl.")
        if self.corpus_columns and not self.corpus:
            raise UserError("--corpus-columns needs --corpus. Add it.")
