"""Recognises the names of training, validation and test splits, and picks one."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence

from hvdclip.errors import UserError

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev", "eval"], "val"),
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


@functools.lru_cache(maxsize=256)
def split_of_row(cell: str) -> str | None:
    """Karpathy's `restval` is the part of COCO's validation set that everybody trains on."""
    name = cell.strip().lower()
    if name in ("restval", "trainval"):
        return "train"
    return split_in(name) if " " not in name else None


def split_folders(folders: Sequence[str]) -> dict[str, str]:
    """Each folder's split. A lone `train` among other folders is a class: the vehicle."""
    splits = {name: split for name in folders if (split := split_of(name))}
    return splits if len(splits) > 1 or len(splits) == len(folders) else {}


def chosen(present: Iterable[str], wanted: str | None) -> str | None:
    """The split that stands for the wanted one."""
    return next(filter(set(present).__contains__, _CHOICES[wanted]), None)


def choose(splits: dict[str, str], wanted: str | None, folder: str) -> list[str]:
    """The names that make up the wanted split."""
    if choice := chosen(splits.values(), wanted):
        return [name for name, split in splits.items() if split == choice]
    raise UserError(
        f"{folder} has no {wanted} split, only {', '.join(sorted(set(splits.values())))}. "
        f"To use one of those, give its own path, such as {folder}/{next(iter(splits))}."
    )
