"""The media files below a folder, to be looked up by name, with or without a suffix."""

from __future__ import annotations

import hashlib
import posixpath
from array import array
from collections import deque

import numpy as np

from hvdclip.data.io.names import split_suffix
from hvdclip.data.io.retries import is_lasting
from hvdclip.data.io.storage import Storage
from hvdclip.data.modalities.registry import modality_of


def _hash(stem: str) -> int:
    digest = hashlib.blake2b(stem.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


class MediaTree:
    """Keeps 12 bytes a file: the hash of its stem, and the number of its folder and suffix."""

    def __init__(self, storage: Storage, root: str, most_folders: int | None = None) -> None:
        self.root, self.is_complete = root, True
        hashes, numbers, places = array("q"), array("i"), dict[tuple[str, str], int]()
        waiting, listed = deque([""]), 0
        while waiting:
            if listed == most_folders:
                self.is_complete = False
                break
            prefix, listed = waiting.popleft(), listed + 1
            folders, files = _list(storage, f"{root}/{prefix}".rstrip("/") or "/")
            waiting += (f"{prefix}{name}/" for name in folders)
            for name in filter(modality_of, files):
                stem = split_suffix(name)[0]
                hashes.append(_hash(stem))
                numbers.append(places.setdefault((prefix, name[len(stem) :]), len(places)))
        order = np.argsort(hashes, kind="stable")
        self._hashes, self._numbers = np.asarray(hashes)[order], np.asarray(numbers)[order]
        self._places = list(places)

    def __len__(self) -> int:
        return len(self._hashes)

    def digest(self) -> str:
        content = self._hashes.tobytes() + self._numbers.tobytes() + repr(self._places).encode()
        return hashlib.sha256(content).hexdigest()

    def find(self, name: str, *, any_start: bool = False) -> list[str]:
        """The paths, from the root, that end in this name.

        With `any_start`, the name's folders may be another machine's: the best matches count.
        """
        name = name.replace("\\", "/").removeprefix("./")
        folder, base = posixpath.split(name)
        stem, suffix = (split_suffix(base)[0], True) if modality_of(base) else (base, False)
        first = self._hashes.searchsorted(key := _hash(stem))
        places = (
            self._places[x] for x in self._numbers[first : self._hashes.searchsorted(key, "right")]
        )
        paths = [
            f"{x}{stem}{y}"
            for x, y in places
            if not suffix or y.lower() == base[len(stem) :].lower()
        ]
        if not folder:
            return paths
        wanted = folder.split("/")[::-1]
        shared = [
            len(posixpath.commonprefix([wanted, f"{self.root}/{x}".split("/")[-2::-1]]))
            for x in paths
        ]
        least = max(shared, default=0) if any_start else len(wanted)
        return [path for path, depth in zip(paths, shared, strict=True) if depth >= least]


def _list(storage: Storage, folder: str) -> tuple[list[str], list[str]]:
    try:
        return storage.list_folder(folder)
    except OSError as error:
        if is_lasting(error):
            return [], []
        raise
