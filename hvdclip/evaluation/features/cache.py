"""Features on disk, under a key of all that they depend on."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save_file

from hvdclip.atomic import atomic_path
from hvdclip.cache import cache_folder
from hvdclip.distributed import trees
from hvdclip.distributed.group import Group
from hvdclip.elastic.environment import local_slot
from hvdclip.evaluation.features.table import Parcel
from hvdclip.models.base import TwoTowerModel

log = logging.getLogger(__name__)

# It is part of each file's name, so no release reads another format.
FORMAT_VERSION = 1


def model_digest(model: TwoTowerModel) -> str:
    """Of the weights, the architecture and the tokenizer."""
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory() as folder:
        model.save_architecture(Path(folder))
        for path in sorted(x for x in Path(folder).rglob("*") if x.is_file()):
            digest.update(path.read_bytes())
    for name, tensor in model.network.state_dict().items():
        digest.update(name.encode())
        digest.update(trees.as_bytes(tensor).cpu().numpy().data)
    return digest.hexdigest()


class FeatureCache:
    """Hosts may share the folder or have one each. The files used longest ago make room."""

    def __init__(self, gigabytes: float) -> None:
        self._folder, self._limit = cache_folder("features"), gigabytes * 1e9

    def fetch(self, group: Group, key: str, is_current: Callable[[Parcel], bool]) -> Parcel | None:
        """The parcel, if any worker's disk has it. Every worker must call it."""
        parcel = self._read(key)
        if parcel is not None and not is_current(parcel):
            parcel = None
        held = [x for (x,) in group.gather_integers([parcel is not None], "cache.held")]
        if all(held) or not any(held):
            return parcel
        holder = held.index(1)
        return group.gather_values(parcel if group.rank == holder else None, "cache.share")[holder]

    def store(self, group: Group, key: str, parcel: Parcel) -> bool:
        """Whether it could be kept. Every worker must call it."""
        kept = group.run_on_rank0(lambda: self._write(key, parcel), "cache.store")
        if kept and local_slot() == 0 and not self._path(key).exists():
            self._write(key, parcel)
        return kept

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.v{FORMAT_VERSION}.safetensors"

    def _read(self, key: str) -> Parcel | None:
        try:
            parcel = load(self._path(key).read_bytes())
        except (OSError, SafetensorError):
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path(key))
        return parcel

    def _write(self, key: str, parcel: Parcel) -> bool:
        size = sum(x.nbytes for x in parcel.values())
        if size > self._limit:
            return False
        try:
            self._shrink_to(self._limit - size)
            with atomic_path(self._path(key)) as temporary:
                save_file({name: x.contiguous() for name, x in parcel.items()}, temporary)
        except (OSError, SafetensorError) as error:
            log.warning("going on without the feature cache in %s: %s", self._folder, error)
            self._limit = 0
            return False
        return True

    def _shrink_to(self, room: float) -> None:
        files = []
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # Another job has just removed it.
                files.append((path.stat(), path))
        for status, path in sorted(files, key=lambda x: -x[0].st_mtime):
            room -= status.st_size
            if room < 0:
                path.unlink(missing_ok=True)
