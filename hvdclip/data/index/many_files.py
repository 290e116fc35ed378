"""Looks up the sizes and stamps of many shards, without a request for each from every worker.

Processes that share the cache folder take turns. One takes another's answer only if that look
began after it arrived itself, so no answer is older than its own would be.
"""

from __future__ import annotations

import contextlib
import json
import posixpath
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from hvdclip.atomic import write_text
from hvdclip.data.index.cache import digest_of, index_path, lock
from hvdclip.data.index.spot_checks import map_waiting, spread
from hvdclip.data.io.storage import File, Storage

_MANY = 100
_WITNESSES = 8
_LOCK_SECONDS, _SECONDS_A_FILE = 30, 0.002


def look_up(storage: Storage, paths: Sequence[str], stat: Callable[[str], File]) -> list[File]:
    """`stat` looks at one file, and raises if it is missing."""
    if len(paths) < _MANY:
        return map_waiting(stat, paths, storage.remote)
    # Hosts may have different disks, or accounts, under one name.
    witnesses = map_waiting(
        stat, [paths[n] for n in spread(len(paths), _WITNESSES)], storage.remote
    )
    if not storage.remote:
        witnesses += map(stat, sorted({posixpath.dirname(x) or "." for x in paths})[:_MANY])
    answer = index_path("sizes", paths).with_suffix(".json")
    latest_look = answer.with_suffix(".look")
    at_arrival = _read(latest_look)
    with lock(answer, _LOCK_SECONDS + _SECONDS_A_FILE * len(paths)) as held:
        if (look := _read(latest_look)) != at_arrival:
            with contextlib.suppress(ValueError):
                key, files = json.loads(_read(answer))
                if key == digest_of(look, witnesses):
                    return [File(path, *x) for path, x in zip(paths, files, strict=True)]
        look = uuid.uuid4().hex
        if held:
            _write(latest_look, look)
        found = _ask(storage, paths, stat)
        if held:
            _write(answer, json.dumps([digest_of(look, witnesses), [x[1:] for x in found]]))
        return found


def _ask(storage: Storage, paths: Sequence[str], stat: Callable[[str], File]) -> list[File]:
    listed: dict[str, File] = {}
    folders = [path.rpartition("/")[0] for path in paths]
    examples = dict(zip(folders, paths, strict=True))
    for folder, count in Counter(folders).items():
        files, example = storage.listed_files(folder) if count >= _MANY else {}, examples[folder]
        # Reads compare a file's stamp with this one, so a listing must give the same kind.
        if example in files and files[example] == stat(example):
            listed |= files
    return map_waiting(lambda path: listed.get(path) or stat(path), paths, storage.remote)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _write(path: Path, text: str) -> None:
    with contextlib.suppress(OSError):  # A cache that is full or read-only only costs requests.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, text)
