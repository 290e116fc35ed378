"""Finds the table in a published dataset's top folder, where no file's suffix gives it away."""

from __future__ import annotations

import itertools
import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace

from hvdclip.data.formats import splits
from hvdclip.data.formats.base import Request
from hvdclip.data.formats.media_tree import MediaTree
from hvdclip.data.formats.registry import choose_format
from hvdclip.data.formats.sidecars import split_member
from hvdclip.data.formats.tables import names
from hvdclip.data.formats.tables.format import first_head
from hvdclip.data.formats.tables.head import Head
from hvdclip.data.formats.tables.media import MediaFinder, is_for_annotations
from hvdclip.data.io.names import TABLES, is_paperwork, split_suffix, table_suffix
from hvdclip.data.io.storage import File, Storage
from hvdclip.data.modalities.registry import modality_of
from hvdclip.errors import UserError

# More files than these are each the notes on one sample or one class.
_MOST_CANDIDATES = 32
_FEW_FOLDERS = 8
_SMALL_FOLDER_BYTES = 1 << 16
# Such folders share out a dataset's files, and are no classes.
_PARTS = re.compile(
    r"(images?|imgs?|audios?|wavs?|clips|videos?|masks?|part|fold|batch|shard)[\W_\d]*$",
    re.IGNORECASE,
)
_LAYOUTS = ("karpathy", "msrvtt", "llava")


def with_table(request: Request, folder: str) -> Request | None:
    """The request for the one table that describes the media files in `folder`, if any does."""
    if table := _find_table(request, folder):
        return replace(request, files=[table], folder=folder)
    # Kaggle's labels.csv lies beside train/ and test/, which hold nothing but the files.
    top = request.folder
    if top and posixpath.dirname(folder) == top and splits.split_of(posixpath.basename(folder)):
        folders, files = request.storage.list_folder(folder)
        if not folders and all(map(modality_of, files)) and not request.config.media_root:
            within = _within(request, folder)
            if (table := _find_table(within, top)) and _is_for(request, table, folder):
                return replace(within, files=[table])
    return None


def _within(request: Request, folder: str) -> Request:
    return replace(request, config=replace(request.config, media_root=folder))


def _is_for(request: Request, table: File, folder: str) -> bool:
    """The files of each split may be numbered alike, and only those of training have labels."""
    top, name = posixpath.split(folder)
    split = splits.split_of(name)
    if own := splits.split_in(posixpath.basename(table.path)):
        return own == split
    training = [x for x in request.storage.list_folder(top)[0] if splits.split_of(x) == "train"]
    others = (replace(_within(request, f"{top}/{x}"), files=[table]) for x in training if x != name)
    return not any(map(_describes_files, others))


def _find_table(request: Request, folder: str) -> File | None:
    paths = list(_candidates(request.storage, folder, depth=2))
    found = filter(None, map(request.storage.find, paths if len(paths) <= _MOST_CANDIDATES else ()))
    tables = {
        x.path: x for x in found if _describes_files(replace(request, files=[x], folder=folder))
    }
    if tables and describes_itself(request.storage, folder):
        rivals = (replace(request, files=[x], folder=folder) for x in tables.values())
        tables = {x.files[0].path: x.files[0] for x in rivals if _says_more(x, folder)}
    by_split = {x: split for x in tables if (split := splits.split_in(posixpath.basename(x)))}
    if len(tables) > 1 and len(by_split) == len(tables):
        tables = {x: tables[x] for x in splits.choose(by_split, request.split, folder)}
    if len(tables) > 1:
        listed = ", ".join(posixpath.relpath(x, folder) for x in list(tables)[:10])
        raise UserError(
            f"{folder} holds several tables: {listed}. Give the path of one, or pass "
            "--dataset-type folder to read the loose files."
        )
    return next(iter(tables.values()), None)


def describes_itself(storage: Storage, folder: str) -> bool:
    """Whether it has class folders, or a caption beside each file."""
    folders, files = storage.list_folder(folder)
    others = (x for x in folders if not (_PARTS.search(x) or splits.split_in(x)))
    inner = (
        storage.list_folder(f"{folder}/{x}")[1] for x in itertools.islice(others, _FEW_FOLDERS)
    )
    classes = list(itertools.islice((x for x in inner if any(map(modality_of, x))), 2))
    for listed in (files, *classes):
        samples = {split_suffix(x)[0] for x in listed if modality_of(x)}
        if 2 * len(samples & {split_member(x)[0] for x in listed if x.endswith(".txt")}) > len(
            samples
        ):
            return True
    return len(classes) > 1


def _says_more(request: Request, folder: str) -> bool:
    """And is no list of checksums, credits or predictions that somebody left there."""
    kind = choose_format(request.storage, request.files[0], None)
    if kind.name in _LAYOUTS:
        return True
    head = first_head(request)
    asked = [names.plain(x) for given in request.config.roles().values() for x in given]
    usual = (*names.CAPTIONS, *names.OTHER_CAPTIONS, *names.LABELS, *names.OTHER_LABELS, "split")
    if not (head.find([*asked, *usual]) or names.numbered_captions(head.columns)):
        return False
    if splits.split_in(posixpath.basename(head.path)):
        return True
    rows = len(kind.open(replace(request, split=None)))
    return 2 * rows > len(MediaTree(request.storage, folder))


def _candidates(storage: Storage, folder: str, depth: int) -> Iterator[str]:
    folders, files = storage.list_folder(folder)
    tables = [x for x in files if table_suffix(x) in (*TABLES, "txt", "json", "token", "lst")]
    samples = {split_suffix(x)[0] for x in files if modality_of(x)} if tables else set()
    # img2dataset's metadata, and the caption beside each file, describe no dataset.
    samples |= {x for x in folders if not splits.split_of(x)}
    others = (x for x in tables if split_member(x)[0] not in samples)
    yield from (f"{folder}/{x}" for x in others if not is_paperwork(x))
    for name in folders if depth else ():
        path = f"{folder}/{name}"
        # Listing every class folder would slow down each start.
        is_small = len(folders) <= _FEW_FOLDERS and not storage.remote
        is_small = is_small and storage.stat(path).size <= _SMALL_FOLDER_BYTES
        if (is_small or is_for_annotations(name)) and not splits.split_of(name):
            yield from _candidates(storage, path, depth - 1)


def _describes_files(request: Request) -> bool:
    kind = choose_format(request.storage, request.files[0], None).name
    if kind in _LAYOUTS:
        return True
    if kind != "csv":
        return False
    try:
        head = first_head(request)
    except UserError:
        return False  # The folder's own warning names the files that it passes over.
    if len(head.columns) < 2 or "submission" in posixpath.basename(head.path).lower():
        return False
    finder = MediaFinder(request)
    columns = [x for x in head.columns if _may_name_files(head, x) and finder.exist(head.cells[x])]
    return bool(columns and (request.config.media_root or _adds_to_folders(head, columns[0])))


def _may_name_files(head: Head, column: str) -> bool:
    if head.holds_numbers(column):  # A list of classes by number fits files that are named 0.jpg.
        name = names.plain(column)
        is_class = re.match("class|label|category", name) or head.find(["name", "classname"])
        return head.has_header and not is_class and (names.is_id(column) or name in names.FILES)
    return head.holds_media(column) or not head.holds_prose(column)


def _adds_to_folders(head: Head, file: str) -> bool:
    """Not if it only numbers the files of class folders, whose names say more."""
    others = [x for x in head.columns if x != file]
    if head.find(names.SPLITS) or not all(map(head.holds_numbers, others)):
        return True
    return not all("/" in x.removeprefix("./").removeprefix("images/") for x in head.cells[file])
