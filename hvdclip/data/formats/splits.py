"""Recognises the names of training, validation and test splits, and picks one."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hvdclip.errors import UserError

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# Many datasets publish one held-out split, under either name. Neither stands in for training.
_CHOICES = {
    None: ("train", "val", "test"),
    "train": ("train",),
    "val": ("val", "test"),
    "test": ("test", "val"),
}


def split_of(folder: str) -> str | None:
    return _SPLITS.get(folder.lower())


def split_in(name: str) -> str | None:
    """The split in a name such as `train-00003.parquet` or `captions_val2017.json`."""
    return next((_SPLITS[x] for x in re.findall("[a-z]+", name.lower()) if x in _SPLITS), None)


def split_folders(folders: Sequence[str]) -> dict[str, str]:
    """Each folder's split. A lone `train` among other folders is a class: the vehicle."""
    splits = {name: split for name in folders if (split := split_of(name))}
    return splits if len(splits) > 1 or len(splits) == len(folders) else {}


def choose(splits: dict[str, str], wanted: str | None, folder: str) -> list[str]:
    """The names that make up the wanted split."""
    for choice in _CHOICES[wanted]:
        if names := [name for name, split in splits.items() if split == choice]:
            return names
    raise UserError(
        f"{folder} has no {wanted} split, only {', '.join(sorted(set(splits.values())))}. "
        f"To use one of those, give its own path, such as {folder}/{next(iter(splits))}."
    )
