"""Data formats by name. Ours are a line each; `register_format` adds a user's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, BinaryIO, TypeVar

from hvdclip.config.plugins import import_installed_plugins, load_plugin
from hvdclip.data.formats.base import Format
from hvdclip.data.formats.beir import BeirFormat
from hvdclip.data.formats.chinese_clip import ChineseClipFormat
from hvdclip.data.formats.coco import CocoFormat
from hvdclip.data.formats.folders import FolderFormat
from hvdclip.data.formats.huggingface import HuggingFaceFormat
from hvdclip.data.formats.img2dataset import Img2DatasetFormat
from hvdclip.data.formats.karpathy import KarpathyFormat
from hvdclip.data.formats.llava import LlavaFormat
from hvdclip.data.formats.msrvtt import MsrVttFormat
from hvdclip.data.formats.shards import ShardFormat
from hvdclip.data.formats.tables.format import TableFormat
from hvdclip.data.formats.user_rows import UserFormat
from hvdclip.data.io.storage import File, Storage
from hvdclip.data.user_code import UserFunction, as_strings, check_name
from hvdclip.errors import UserError, unknown_name

Function = TypeVar("Function", bound=Callable[[BinaryIO], Iterable[Mapping[str, Any]]])

AUTO = "auto"
# Whatever no format recognises is read as one of these.
_ANY_FILE, _ANY_FOLDER = TableFormat(), FolderFormat()
# In the order in which they are asked, so the more particular come first.
_OURS: tuple[Format, ...] = (
    ShardFormat(),
    KarpathyFormat(),
    MsrVttFormat(),
    LlavaFormat(),
    BeirFormat(),
    CocoFormat(),
    ChineseClipFormat(),
    HuggingFaceFormat(),
    Img2DatasetFormat(),
    _ANY_FILE,
    _ANY_FOLDER,
)

_users: dict[str, UserFormat] = {}


def register_format(
    name: str, *, patterns: str | Iterable[str] = ()
) -> Callable[[Function], Function]:
    """Name a function that takes an open binary file, and yields a dict for each sample in it.

    The keys are file, content, caption and label, or for texts anchor, positive, negative, score
    and label. Files whose names match one of the `patterns`, such as "*.album", are read with it
    unasked, and any others with `--dataset-type NAME`.
    """
    check_name("format", name, [AUTO, *(x.name for x in _OURS)])

    def register(read: Function) -> Function:
        _users[name] = UserFormat(name, as_strings(patterns), UserFunction(read))
        return read

    return register


def _formats() -> list[Format]:
    import_installed_plugins()
    return [*(_users[name] for name in sorted(_users)), *_OURS]


def format_names() -> list[str]:
    return [AUTO, *(x.name for x in _formats())]


def named_format(dataset_type: str) -> Format | None:
    """By its name, or as the `package.module:function` that was registered. None for auto."""
    if ":" in dataset_type:
        function = load_plugin("format", dataset_type)
        for own in _users.values():
            if own.read.function is function:
                return own
        raise UserError(f"{dataset_type} is no format. Put @hvdclip.register_format(...) above it.")
    if dataset_type not in format_names():
        raise unknown_name("--dataset-type", dataset_type, format_names())
    return next((x for x in _formats() if x.name == dataset_type), None)


def formats_under(named: Format | None) -> list[Format]:
    """Those that may read the data, in the order in which to ask them."""
    return [x for x in _formats() if named in (None, x) or (named and named.name in x.also_under)]


def choose_format(storage: Storage, first: File, named: Format | None) -> Format:
    """A job has one `--dataset-type` for all its data, so a file ignores one for folders."""
    if named and named.opens_folders != first.is_folder:
        named = None
    for candidate in formats_under(named):
        fits = candidate.opens_folders == first.is_folder
        if candidate is named or (fits and candidate.recognises(storage, first)):
            return candidate
    return _ANY_FOLDER if first.is_folder else _ANY_FILE
