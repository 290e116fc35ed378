"""Finds where the files are that a table names."""

from __future__ import annotations

import functools
import os
import posixpath
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from hvdclip.data.formats.base import Request
from hvdclip.data.formats.cells import path_in
from hvdclip.data.formats.media_tree import MediaTree
from hvdclip.data.formats.places import media_root
from hvdclip.data.formats.splits import split_in
from hvdclip.data.index.spot_checks import map_waiting, spread
from hvdclip.data.io.schemes import storage_for
from hvdclip.data.io.storage import is_url
from hvdclip.data.modalities.registry import modality_of
from hvdclip.data.sample import BadSample
from hvdclip.errors import UserError

# A table may lie in a home folder, all of which must not be searched.
_MOST_FOLDERS = 5000
# Beside any other folder than such a one, a file of the same name may be another dataset's.
_ANNOTATIONS = re.compile(
    r"(meta(data)?|anno\w*|labels?|captions?|texts?|csvs?|jsons?|splits?|lists?|truth|gt|info|"
    r"tables?|manifests?|data|index|sets)([\W_]files)?$",
    re.IGNORECASE,
)
# Images in such a folder are more likely to be masks than samples.
_MASKS = re.compile(r"(anno\w*|labels?|truth|gt)$", re.IGNORECASE)

# A table's path, and the name of a file in it.
Named = tuple[str, str]


def is_for_annotations(folder: str) -> bool:
    return bool(_ANNOTATIONS.search(folder))


@dataclass(frozen=True)
class FromBase:
    """Relative names start at `base`, which may itself be relative to each table's folder."""

    base: str

    def key(self) -> object:
        return self.base

    def path(self, table: str, name: str) -> str:
        if is_url(name):
            return name
        root = _start(table, self.base)
        path = posixpath.join(root, os.path.expanduser(name).removeprefix("./"))
        if "\\" in name and not os.path.exists(path):  # Written on Windows.
            path = posixpath.join(root, name.replace("\\", "/").removeprefix("./"))
        return path


@functools.lru_cache(maxsize=256)
def _start(table: str, base: str) -> str:
    if base.startswith("/") or is_url(base):
        return base
    root = posixpath.dirname(table)
    for part in filter(None, base.split("/")):
        root = posixpath.dirname(root) if part == ".." else posixpath.join(root, part)
    return root


@dataclass(frozen=True)
class InTree:
    """Each file is anywhere below one folder."""

    tree: MediaTree
    any_start: bool
    modality: str | None

    def key(self) -> object:
        return self.tree.root, self.tree.digest(), self.any_start, self.modality

    def matches(self, table: str, name: str) -> list[str]:
        paths = self.tree.find(name, any_start=self.any_start)
        if len(paths) > 1:
            paths = [x for x in paths if modality_of(x) == self.modality] or paths
            split = split_in(posixpath.basename(table))
            paths = [x for x in paths if split and split_in(posixpath.dirname(x)) == split] or paths
        return [f"{self.tree.root}/{x}" for x in paths]

    def path(self, table: str, name: str) -> str:
        paths = self.matches(table, name)
        if len(paths) > 1:
            raise BadSample(f"{name} may be {paths[0]} or {paths[1]}. Write more of its path.")
        return paths[0] if paths else FromBase(self.tree.root).path(table, name)


Locator = FromBase | InTree


class MediaFinder:
    def __init__(self, request: Request) -> None:
        self._request, self._table = request, request.files[0].path
        self._root = media_root(request.config)
        self._trees: dict[str, MediaTree] = {}

    def exist(self, names: Sequence[str]) -> bool:
        """Whether most of these, from the first table, are files."""
        named = [
            (self._table, path_in(names[x])) for x in spread(len(names), 16) if "\0" not in names[x]
        ]
        named = [x for x in named if not is_url(x[1]) and len(x[1]) < 1000]
        for base in self._bases(()):
            # A folder may be a video's frames, but is more likely to be a class.
            if 2 * len(self._found(FromBase(base), named, folders=False)) > len(named):
                return True
        return any(2 * len(self._hits(x, named)) >= len(named) > 0 for x in self._searched())

    def locate(self, named: Sequence[Named], folders: Sequence[str]) -> tuple[Locator, list[str]]:
        """How to find the files, and some that are there. `folders` are the layout's usual ones."""
        best: tuple[Locator, list[str]] = FromBase(""), []
        for base in map(FromBase, self._bases(folders)):
            found = self._found(base, named)
            if len(found) > len(best[1]):
                best = base, found
            if len(found) == len(named):
                return best
        for root in self._searched():
            if len(hits := self._hits(root, named)) > len(best[1]):
                locator = self._narrowed(root, named)
                return locator, [locator.path(*x) for x in hits]
        return best

    def advice(self) -> str:
        """For files that were not found."""
        if self._root:
            return f"Check --media-root, which is {self._root}."
        return (
            "Give the folder that holds them as --media-root, or another column as --columns "
            "file=NAME."
        )

    def _bases(self, folders: Sequence[str]) -> list[str]:
        if self._root:
            return [self._root]
        return ["", *([] if is_url(self._table) else [os.getcwd()]), *folders, "images", ".."]

    def _found(self, base: FromBase, named: Sequence[Named], folders: bool = True) -> list[str]:
        paths, timeout = [base.path(*x) for x in named], self._request.config.remote_timeout
        files = map_waiting(
            lambda x: storage_for(x, timeout).find(x), paths, any(map(is_url, paths))
        )
        return [x.path for x in files if x and (folders or not x.is_folder)]

    def _searched(self) -> list[str]:
        if self._root:
            return [self._root]
        own, top = posixpath.dirname(self._table), self._request.folder
        if not (top and own.startswith(f"{top}/")):
            if not is_for_annotations(posixpath.basename(own)) or own.count("/") < 2:
                return [own]
            top = posixpath.dirname(own)
        return [top, own] if _MASKS.search(own) else [own, top]

    def _in_tree(self, root: str, *, whole: bool = False) -> InTree:
        tree = self._trees.get(root)
        if tree is None or (whole and not tree.is_complete):
            storage = storage_for(root, self._request.config.remote_timeout)
            most = None if whole or self._root else _MOST_FOLDERS
            tree = self._trees[root] = MediaTree(storage, root, most)
        return InTree(tree, bool(self._root), self._request.modality)

    def _hits(self, root: str, named: Sequence[Named]) -> list[Named]:
        local = [x for x in named if self._root or not is_url(x[1])]
        return [x for x in local if self._in_tree(root).matches(*x)]

    def _narrowed(self, root: str, named: Sequence[Named]) -> InTree:
        """All of `root`, unless the same names are in several of its folders."""
        locator = self._in_tree(root, whole=True)
        twice = next((x for x in (locator.matches(*y) for y in named) if len(x) > 1), None)
        if twice is None:
            return locator
        above = posixpath.commonpath(twice)
        tops = Counter(f"{above}/{x[len(above) + 1 :].partition('/')[0]}" for x in twice)
        usual = [x for x in tops if posixpath.basename(x).lower() in ("images", "jpegimages")]
        if len(usual) == 1 and len(self._hits(usual[0], named)) == len(self._hits(root, named)):
            return self._narrowed(usual[0], named)
        if len({posixpath.dirname(x) for x in twice}) == 1:
            remedy = "Write each name with its suffix, or pass --modality if that tells them apart."
        else:
            flags = (f"--media-root {shlex.quote(x)}" for x in tops if x not in twice)
            remedy = f"Choose with {', or '.join([*flags][:4])}, or write more of each path."
        raise UserError(
            f"{self._table} names a file that may be {twice[0]} or {twice[1]}. {remedy}"
        )
