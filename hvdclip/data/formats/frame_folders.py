"""A sample that is kept as a folder of frames, each a file of the modality `frames`."""

from __future__ import annotations

import errno

from hvdclip.data.index.stats import natural_key
from hvdclip.data.io.storage import Storage
from hvdclip.data.modalities.registry import modality_of


def frame_paths(storage: Storage, folder: str, frames: str) -> list[str]:
    """In the order of their numbers. A folder without any names one that is not there."""
    try:
        return _listed(storage, folder, frames)
    except OSError as error:
        return [error.filename or folder]


def read_frames(storage: Storage, folder: str, frames: str) -> tuple[bytes, ...]:
    return tuple(map(storage.read_file, _listed(storage, folder, frames)))


def _listed(storage: Storage, folder: str, frames: str) -> list[str]:
    names = [x for x in storage.list_folder(folder)[1] if modality_of(x) == frames]
    if not names:
        raise FileNotFoundError(errno.ENOENT, "it has no frames", f"{folder}/*.jpg")
    return [f"{folder}/{name}" for name in sorted(names, key=natural_key)]
