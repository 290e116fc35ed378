"""From what the user typed to the files that it means."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence

from braceexpand import braceexpand

from hvdclip.data.formats import splits
from hvdclip.data.formats.base import Format, Listing
from hvdclip.data.formats.companions import read_list
from hvdclip.data.formats.hub import configs_in
from hvdclip.data.formats.registry import formats_under
from hvdclip.data.formats.shards import is_shard
from hvdclip.data.index.many_files import look_up
from hvdclip.data.index.stats import natural_key
from hvdclip.data.io.names import is_litter
from hvdclip.data.io.retries import NoSuchData, is_lasting
from hvdclip.data.io.storage import File, Storage, is_url
from hvdclip.data.modalities.registry import modality_of
from hvdclip.errors import UserError

_MAX_FILES = 2_000_000


def find_files(storage: Storage, spec: str, split: str | None, named: Format | None) -> list[File]:
    """The files of some format, or folders. `named` is the format that the user asked for."""
    return [
        found
        for file in _expand(storage, spec)
        for found in (_in_folder(storage, file.path, split, named) if file.is_folder else [file])
    ]


def _expand(storage: Storage, spec: str) -> list[File]:
    wild = re.search(r"[*\[]" if is_url(spec) else r"[*?\[]", spec)
    if not (wild or "{" in spec) or (not storage.remote and os.path.exists(spec)):
        if storage.remote and not storage.find(spec) and _has_shard_count(storage, spec):
            return [File(spec, 0, "", is_folder=True)]  # Not every server lists its folders.
        return _stat_all(storage, [spec])
    paths = _expand_braces(spec)
    if wild:
        paths = [x for pattern in paths for x in sorted(storage.glob(pattern), key=natural_key)]
        paths = [x for x in paths if not is_litter(x.rpartition("/")[2])]
        paths = [x for x in paths if is_shard(x)] or paths
        if not paths:
            raise NoSuchData(f"no file matches {spec}. Check the pattern.")
    return _stat_all(storage, paths)


def _expand_braces(spec: str) -> list[str]:
    too_many = UserError(f"{spec} names over {_MAX_FILES:,} files. Check its range.")
    # braceexpand holds each range in memory before it yields the first name.
    if any(abs(int(b) - int(a)) > _MAX_FILES for a, b in re.findall(r"(-?\d+)\.\.(-?\d+)", spec)):
        raise too_many
    try:
        paths = list(itertools.islice(braceexpand(spec, escape=False), _MAX_FILES + 1))
    except ValueError:
        raise UserError(f"the braces of {spec} do not match. Write {{00000..00099}}.tar.") from None
    if len(paths) > _MAX_FILES:
        raise too_many
    return paths


def _has_shard_count(storage: Storage, folder: str) -> bool:
    return any(storage.find(f"{folder}/{x}nshards.txt") for x in ("", "train/", "test/"))


def _stat_all(storage: Storage, paths: Sequence[str]) -> list[File]:
    def stat(path: str) -> File:
        try:
            return storage.stat(path)
        except OSError as error:
            if not is_lasting(error):
                raise
            if isinstance(error, PermissionError):
                raise NoSuchData(f"access to {path} is refused. Check the permissions.") from None
            remedy = (
                "Check the path." if len(paths) == 1 else "Fetch it, or leave it out of the list."
            )
            if not storage.remote and re.fullmatch(r"[\w-]+/[\w-]+", os.path.relpath(path)):
                remedy += (
                    f" For a dataset on the Hugging Face Hub, write hf:{os.path.relpath(path)}."
                )
            raise NoSuchData(f"there is no file or folder {path}. {remedy}") from None

    return look_up(storage, paths, stat)


def _list(storage: Storage, folder: str) -> tuple[list[str], list[str]]:
    try:
        return storage.list_folder(folder)
    except OSError as error:
        if not is_lasting(error):
            raise
        if known := [
            x for x in ("train", "val", "test") if storage.find(f"{folder}/{x}/nshards.txt")
        ]:
            return known, []
        raise NoSuchData(
            f"cannot list {folder}. Check its permissions, or name its files."
        ) from None


def _in_folder(
    storage: Storage, folder: str, split: str | None, named: Format | None
) -> list[File]:
    if count := read_list(storage, f"{folder}/nshards.txt"):
        if not count[0].isdecimal() or not 0 < int(count[0]) <= _MAX_FILES:
            raise UserError(f"{folder}/nshards.txt holds {count[0]!r}. Write the number of shards.")
        return _stat_all(storage, [f"{folder}/{n}.tar" for n in range(int(count[0]))])
    formats, itself = formats_under(named), File(folder, 0, "", is_folder=True)
    if any(x.opens_folders and x.recognises(storage, itself) for x in formats):
        return [itself]
    folders, files = _list(storage, folder)
    listing = Listing(folders, files, lambda name: _list(storage, f"{folder}/{name}")[1])
    kind, names = next(((x, picked) for x in formats if (picked := x.pick(listing))), (None, []))
    by_split = {name: x for name in names if (x := splits.split_in(name.rpartition("/")[2]))}
    # Kaggle's train.csv lies beside train/ and test/, and does not stand for both.
    in_folders = splits.chosen(splits.split_folders(folders).values(), split)
    is_elsewhere = in_folders and not splits.chosen(by_split.values(), split)
    if names and len(by_split) == len(names) and not is_elsewhere:
        lone = len(set(by_split.values())) == 1
        names = splits.choose(by_split, None if lone else split, folder)
    elif by_split := splits.split_folders(folders):
        name = splits.choose(by_split, split, folder)[0]
        return _in_folder(storage, f"{folder}/{name}", None, named)
    if kind is None:
        return _in_subfolders(storage, folder, folders, split, named)
    if not kind.belong_together(names):
        raise UserError(
            f"{folder} holds several {kind.noun}s: {', '.join(names[:10])}. Give the path of one, "
            "or pass --dataset-type folder to read the loose files."
        )
    return _stat_all(storage, [f"{folder}/{name}" for name in sorted(names, key=natural_key)])


def _refuse_configs(storage: Storage, folder: str, folders: list[str]) -> None:
    """The folders of a dataset from the hub may be its variants, and not its parts."""
    if len(folders) > 1 and (card := storage.find(f"{folder}/README.md")):
        configs = configs_in(storage.read_range(card, 0, card.size).decode(errors="replace"))
        if len(configs) > 1:
            raise UserError(
                f"{folder} holds the configs {', '.join(list(configs)[:10])}. Give the folder of "
                f"one, such as {folder}/{folders[0]}."
            )


def _in_subfolders(
    storage: Storage, folder: str, folders: list[str], split: str | None, named: Format | None
) -> list[File]:
    """Shards or tables one level down, or else the folder itself, for its loose files."""
    if folders and not (named and named.opens_folders):
        first = _list(storage, f"{folder}/{folders[0]}")[1]
        packed = any(x.is_part(name) for x in formats_under(None) for name in first)
        if packed and not any(map(modality_of, first)):
            _refuse_configs(storage, folder, folders)
            found = (_in_folder(storage, f"{folder}/{x}", split, None) for x in folders)
            return [file for files in found for file in files if not file.is_folder]
    if named and not named.opens_folders:
        raise UserError(f"{folder} holds no {named.noun}. Check the path, or drop --dataset-type.")
    return [File(folder, 0, "", is_folder=True)]
