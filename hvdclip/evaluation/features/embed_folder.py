"""Reads the folder that `embed` writes."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hvdclip.data.sample import Sample
from hvdclip.errors import UserError
from hvdclip.evaluation.features.provenance import Provenance
from hvdclip.evaluation.results import FORMAT_VERSION
from hvdclip.runs.files import read_versioned

SUMMARY = "embedding.json"
_ARRAYS = ("features", "ids", "labels", "text_features", "text_rows")
FILES = (*(f"{name}.npy" for name in _ARRAYS), "samples.jsonl", "bad_samples.jsonl")


def is_embed_folder(path: str | Path) -> bool:
    return os.path.isfile(os.path.join(path, SUMMARY))


def holds_only_an_embedding(path: str) -> bool:
    """`embed` may also have written into the folder of the data itself."""
    return is_embed_folder(path) and all(
        name in (SUMMARY, *FILES) or name.startswith(".") for name in os.listdir(path)
    )


class EmbedFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.summary: dict[str, Any] = read_versioned(path / SUMMARY, FORMAT_VERSION)
            self.classes = tuple(map(str, self.summary["classes"]))
            self.rows = int(self.summary["samples"])
        except UserError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{path} is not a finished folder of `hvdclip embed`: {SUMMARY} cannot be read "
                f"({getattr(error, 'strerror', error)}). Check the path, or embed the data again."
            ) from None
        self.provenance = Provenance.read(self.summary.get("encoder", self.summary), path / SUMMARY)

    def samples(self) -> Iterator[Sample]:
        """One for each row, without its content unless that is a text."""
        path, number = self.path / "samples.jsonl", 0
        try:
            with path.open("rb") as file:
                for number, line in enumerate(file, start=1):  # noqa: B007
                    row = json.loads(line)
                    labels = tuple(range(len(self.classes)).index(x) for x in row["labels"])
                    yield Sample(
                        str(row["key"]), row.get("text", b""), tuple(row["texts"]), labels=labels
                    )
        except OSError as error:
            raise self.damaged(f"{path.name} cannot be read ({error.strerror})") from None
        except (ValueError, KeyError, TypeError):
            raise self.damaged(f"line {number} of {path.name} is damaged") from None
        self.require_rows(path.name, number)

    def array(self, name: str) -> np.ndarray:
        """Mapped, not read."""
        try:
            return np.lib.format.open_memmap(self.path / f"{name}.npy", "r")
        except (OSError, ValueError) as error:
            raise self.damaged(f"{name}.npy cannot be read ({error})") from None

    def require_rows(self, name: str, rows: int) -> None:
        if rows != self.rows:
            raise self.damaged(f"{name} has {rows:,} rows, and {SUMMARY} says {self.rows:,}")

    def damaged(self, how: str) -> UserError:
        return UserError(f"in {self.path}, {how}. Embed the data again.")
