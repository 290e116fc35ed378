"""What a file's name says about it."""

from __future__ import annotations

# The suffixes of the files that hold a sample's caption or label, and of those that list samples.
SIDECARS = ("txt", "json", "cls", "npy")
TABLES = ("csv", "tsv", "jsonl", "ndjson", "parquet")


def split_suffix(name: str) -> tuple[str, str]:
    """The name up to its last dot, and the rest in lower case."""
    stem, dot, suffix = name.rpartition(".")
    return (stem, suffix.lower()) if dot and "/" not in suffix else (name, "")


def is_litter(name: str) -> bool:
    """Whether a relative path is hidden, or is what a file manager leaves behind."""
    if "/." not in name and name[:1] != "." and "__MACOSX" not in name:
        return False
    parts = name.split("/")
    return any(x == "__MACOSX" or (x.startswith(".") and x not in (".", "..")) for x in parts)
