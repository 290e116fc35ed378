"""From one path, pattern or name to its format, and the dataset that this opens."""

from __future__ import annotations

import dataclasses
import posixpath

from hvdclip.config.data import ReadConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.formats import hub, splits
from hvdclip.data.formats.base import Format, Request
from hvdclip.data.formats.finding import find_files
from hvdclip.data.formats.media_tree import MediaTree
from hvdclip.data.formats.places import absolute, unzipped
from hvdclip.data.formats.registry import choose_format, named_format
from hvdclip.data.formats.top_folder import describes_itself, with_table
from hvdclip.data.io.schemes import storage_for
from hvdclip.data.modalities.registry import find_modality
from hvdclip.errors import UserError

_READING_FLAGS = ("media_root", "encoding", "csv_separator", "csv_quotes", "label_separator")
_FOLDERS_SEARCHED = 20
_MOST_FIGURES = 3  # Those of a README.


def open_one(text: str, config: ReadConfig, split: str | None, modality: str | None) -> Dataset:
    if hub.is_hub_name(text):
        spec, paths = hub.download(text, split)
    else:
        paths = [spec := unzipped(absolute(text), config)]
    storage, named = storage_for(spec, config.remote_timeout), named_format(config.dataset_type)
    files = [file for path in paths for file in find_files(storage, path, split, named)]
    if any(file.is_folder != files[0].is_folder for file in files):
        raise UserError(f"{spec} names both files and folders. Join different datasets with ::.")
    folder = spec if files[0].path.startswith(f"{spec}/") else None
    request = Request(storage, files, config, split, modality, folder)
    kind = choose_format(storage, files[0], named)
    is_loose = kind.name == "folder" and len(files) == 1 and not named
    if is_loose and (described := with_table(request, files[0].path)):
        request, kind = described, choose_format(storage, described.files[0], None)
        dataset = _open_found_table(kind, request)
    else:
        dataset = kind.open(request)
    info = dataset.info
    if request.folder and not named and not modality and find_modality(info.modality).is_text:
        _refuse_texts_among_media(request, request.folder)
    dataset.info = dataclasses.replace(
        info,
        remarks=(*_remarks(request, spec, dataset), *info.remarks),
        warnings=(*info.warnings, *_unused_flags(kind, config, text, info.layout)),
    )
    return dataset


def _open_found_table(kind: Format, request: Request) -> Dataset:
    """The user gave a folder, and may not want the table that lies in it."""
    other_way = "To read the folder without that table, pass --dataset-type folder."
    try:
        dataset = kind.open(request)
    except UserError as error:
        error.args = (f"{error} {other_way}",)
        raise
    if request.folder and describes_itself(request.storage, request.folder):
        warning = f"{request.files[0].path} wins over class folders and caption files. {other_way}"
        dataset.info = dataclasses.replace(dataset.info, warnings=(*dataset.info.warnings, warning))
    return dataset


def _refuse_texts_among_media(request: Request, folder: str) -> None:
    """Such a table is more likely to list classes, or to name the files in a way that we missed."""
    if len(MediaTree(request.storage, folder, _FOLDERS_SEARCHED)) > _MOST_FIGURES:
        raise UserError(
            f"{folder} holds media files, and {request.files[0].path}, which names none of them. "
            "Pass --dataset-type folder to read the files, --columns file=NAME if a column does "
            "name them, or --modality text to read the table as texts."
        )


def _remarks(request: Request, spec: str, dataset: Dataset) -> list[tuple[str, str]]:
    path, remarks = request.files[0].path, []
    if request.folder and path != spec:
        more = f" and {len(request.files) - 1:,} more" * (len(request.files) > 1)
        remarks.append(("read from", path + more))
    is_marked = any(heading == "split" for heading, _ in dataset.info.remarks)
    if request.split and not is_marked:
        own = splits.split_in(path.removeprefix(posixpath.dirname(spec)))
        if splits.chosen([own or ""], request.split) is None:
            remarks.append(
                ("split", f"it has no part marked {request.split}, so all of it is read")
            )
    return remarks


def _unused_flags(kind: Format, config: ReadConfig, text: str, layout: str) -> list[str]:
    """One job has one set of these flags for all its data, so a needless one is no error."""
    given = [x for x in _READING_FLAGS if getattr(config, x) and x not in kind.flags]
    flags = [f"--{x.replace('_', '-')}" for x in given]
    if "columns" not in kind.flags:
        flags += (
            f"--columns {x}=" + "".join(y[:1])
            for x, y in config.roles().items()
            if x not in kind.flags
        )
    return [f"{flag} does not apply to {text} ({layout})." for flag in flags]
