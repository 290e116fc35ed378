"""Modalities by name and by suffix. Ours are a line each; `register_modality` adds a user's."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from hvdclip.config.plugins import import_installed_plugins, load_plugin
from hvdclip.data.io.names import SIDECARS, TABLES, split_suffix
from hvdclip.data.modalities.audio import AudioModality
from hvdclip.data.modalities.base import Modality
from hvdclip.data.modalities.converted import ConvertedModality
from hvdclip.data.modalities.image import ImageModality
from hvdclip.data.modalities.text import TextModality
from hvdclip.data.modalities.video import VideoModality
from hvdclip.data.user_code import UserFunction, as_strings, check_name
from hvdclip.errors import UserError, unknown_name

Function = TypeVar("Function", bound=Callable[[bytes], Any])

# Where data holds equally many of several, the earlier is read. Stored runs depend on the order.
_OURS: tuple[Modality, ...] = (
    ImageModality(),
    AudioModality(),
    VideoModality(),
    TextModality(),
)
# An index counts its samples by these words, beside the names of modalities.
_COUNTED = ("texts", "negatives", "answers", "questions", "labels", "multi_label", "unknown")

_users: dict[str, ConvertedModality] = {}
_by_suffix = {suffix: x.name for x in _OURS for suffix in x.suffixes}


def register_modality(
    name: str, *, suffixes: str | Iterable[str], read_as: str
) -> Callable[[Function], Function]:
    """Name a function that decodes the bytes of a file with one of these suffixes.

    `read_as` says which tower reads the result, and so what the function returns: for "image" a
    Pillow image or an array, for "video" a sequence of those, for "audio" a waveform and its
    sample rate, and for "text" a string. A file for which it raises an error is a bad sample.
    """
    ours = {x.name: x for x in _OURS}
    check_name("modality", name, [*ours, *_COUNTED])
    if read_as not in ours:
        raise unknown_name("read_as", read_as, ours)
    endings = tuple(x.lower().removeprefix(".") for x in as_strings(suffixes))
    _check_suffixes(name, endings)

    def register(decode: Function) -> Function:
        _add(ConvertedModality(name, endings, UserFunction(decode), ours[read_as]))
        return decode

    return register


def _check_suffixes(name: str, suffixes: tuple[str, ...]) -> None:
    if not suffixes or not all(re.fullmatch(r"[\w-]+", x) for x in suffixes):
        raise UserError(
            f"the modality {name} needs suffixes, each the part of a file name after the last dot."
        )
    for suffix in suffixes:
        if suffix in (*SIDECARS, *TABLES, "tar") or _by_suffix.get(suffix, name) != name:
            owner = _by_suffix.get(suffix, "captions, labels, tables or shards")
            raise UserError(f"the suffix .{suffix} is taken, for {owner}. Give {name} another.")


def _add(modality: ConvertedModality) -> None:
    for suffix in _users[modality.name].suffixes if modality.name in _users else ():
        _by_suffix.pop(suffix, None)
    _users[modality.name] = modality
    _by_suffix.update(dict.fromkeys(modality.suffixes, modality.name))


def modalities() -> list[Modality]:
    import_installed_plugins()
    return [*_OURS, *(_users[name] for name in sorted(_users))]


def modality_names() -> list[str]:
    return [modality.name for modality in modalities()]


def find_modality(name: str) -> Modality:
    """By its name, or as the `package.module:function` that was registered."""
    if ":" in name:
        function = load_plugin("modality", name)
        for converted in _users.values():
            if converted.decode.function is function:
                return converted
        raise UserError(f"{name} is no modality. Put @hvdclip.register_modality(...) above it.")
    for modality in modalities():
        if modality.name == name:
            return modality
    raise unknown_name("modality", name, modality_names())


def media_suffixes() -> dict[str, str]:
    """The modality of each suffix."""
    import_installed_plugins()
    return _by_suffix


def modality_of(name: str) -> str | None:
    """Of a file, by its path or URL."""
    return media_suffixes().get(split_suffix(name.partition("?")[0] if "://" in name else name)[1])


def modality_of_content(content: bytes) -> str:
    """Images come in too many formats to tell by their first bytes, so they are all the rest."""
    return next((x for x in _OURS if x.recognises(content)), _OURS[0]).name


def users_suffixes() -> list[tuple[str, tuple[str, ...]]]:
    """They decide which files are samples, so they belong to an index's key."""
    return [(x.name, x.suffixes) for x in modalities() if x.name in _users]


class WithModalities:
    """A function for another process, which it gives the modalities registered in this one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (list(_users.values()), self._function)

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)


def _arrive(users: list[ConvertedModality], function: Callable[..., Any]) -> Callable[..., Any]:
    for modality in users:
        _add(modality)
    return function
