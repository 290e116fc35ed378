"""From a path, a zip file or a name on the hub to a place that a storage can read."""

from __future__ import annotations

import os

from hvdclip.config.data import ReadConfig
from hvdclip.data.formats.archives import is_zip, unpack_zip
from hvdclip.data.formats.splits import split_of
from hvdclip.data.io.retries import NoSuchData
from hvdclip.data.io.schemes import storage_for
from hvdclip.data.io.storage import LocalStorage, is_url


def absolute(spec: str) -> str:
    spec = spec.removeprefix("file://")
    return spec.rstrip("/") if is_url(spec) else os.path.abspath(os.path.expanduser(spec))


def unzipped(spec: str, config: ReadConfig) -> str:
    """For a zip file, or a path such as `all.zip/test.csv` inside one, its unpacked copy."""
    parts = spec.split("/")
    for end in (n + 1 for n, part in enumerate(parts) if is_zip(part)):
        storage = storage_for(spec, config.remote_timeout)
        if (file := storage.find("/".join(parts[:end]))) and not file.is_folder:
            folder = unpack_zip(storage, file)
            return "/".join([folder, *parts[end:]]) if parts[end:] else _unwrapped(folder)
    return spec


def _unwrapped(folder: str) -> str:
    folders, files = LocalStorage().list_folder(folder)
    is_wrapper = len(folders) == 1 and not files and not split_of(folders[0])
    return f"{folder}/{folders[0]}" if is_wrapper else folder


def media_root(config: ReadConfig) -> str | None:
    if config.media_root is None:
        return None
    root = unzipped(absolute(config.media_root), config)
    if not is_url(root) and not os.path.isdir(root):
        raise NoSuchData(f"--media-root is {root}, which is no folder or zip file. Check the path.")
    return root
