"""What a file's name says about it."""

from __future__ import annotations

import re

# The suffixes of the files that hold a sample's caption or label, and of those that list samples.
SIDECARS = ("txt", "json", "cls", "npy")
TABLES = ("csv", "tsv", "jsonl", "ndjson", "parquet", "xlsx", "arrow")
_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|copying|citation|notice)\b.*|thumbs\.db|desktop\.ini|\d+_stats\.json|"
    r"\d+\.parquet|(classnames|nshards|dataset_type|zeroshot_classification_templates)\.txt",
    re.IGNORECASE,
)


def split_suffix(name: str) -> tuple[str, str]:
    """The name up to its last dot, and the rest in lower case."""
    stem, dot, suffix = name.rpartition(".")
    return (stem, suffix.lower()) if dot and "/" not in suffix else (name, "")


def table_suffix(name: str) -> str:
    """The suffix under a `.gz`."""
    stem, suffix = split_suffix(name)
    return split_suffix(stem)[1] if suffix == "gz" else suffix


def is_paperwork(name: str) -> bool:
    """Whether a file is known to hold no samples, so that passing over it needs no word."""
    return bool(_PAPERWORK.fullmatch(name))


def is_litter(name: str) -> bool:
    """Whether a relative path is hidden, or is what a file manager leaves behind."""
    if "/." not in name and name[:1] != "." and "__MACOSX" not in name:
        return False
    parts = name.split("/")
    return any(x == "__MACOSX" or (x.startswith(".") and x not in (".", "..")) for x in parts)
