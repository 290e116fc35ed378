"""Turns a Python call's keywords into the typed values of flags."""

from __future__ import annotations

import functools
import numbers
import os
from collections.abc import Mapping
from typing import Any

from hvdclip.config import parsing
from hvdclip.errors import UserError


def read_keywords(
    config_class: Any, keywords: Mapping[str, Any], advice: Mapping[str, str | None] | None = None
) -> dict[str, Any]:
    """Without any default. None counts as not given, and `config` names a YAML file of flags.

    `advice` holds other tools' flags: what to say about each, or None to accept and ignore it.
    """
    raw = {}
    for name, value in keywords.items():
        said = (advice or {}).get(f"--{name.replace('_', '-')}", "")
        if said:
            raise UserError(f"unknown setting {name!r}. {said}")
        if said is not None and value is not None:
            raw[name] = _plain(name, value, named=parsing.takes_names(config_class, name))
    return parsing.with_config_file(config_class, raw)


def is_text(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def name_of(thing: Any) -> str:
    """What stands for an object in a run's settings. It is the same in any process."""
    if isinstance(thing, functools.partial):
        options = (f"{k}={x}" for k, x in thing.keywords.items() if isinstance(x, numbers.Number))
        return f"<{' '.join([name_of(thing.func)[1:-1], *options])}>"
    return f"<{getattr(thing, '__name__', type(thing).__name__).strip('<>')}>"


def _plain(name: str, value: Any, *, named: bool = False) -> Any:
    if isinstance(value, Mapping) and named:
        return {k: x if x is None else _plain(f"{name}[{k!r}]", x) for k, x in value.items()}
    if isinstance(value, Mapping):  # Such as aug_cfg={"scale": (0.8, 1.0)}.
        return [f"{key}={x!r}" for key, x in value.items()]
    if isinstance(value, tuple | list | range):
        return [_plain(name, x, named=named) for x in value]
    if is_text(value):
        return os.fspath(value)
    if not isinstance(value, numbers.Number):
        raise UserError(
            f"{name} is a {type(value).__name__}, but needs a text, a path or a number, as on the "
            "command line. Only hvdclip.train takes a module or a dataset of your own, as its "
            "model or its data."
        )
    return value
