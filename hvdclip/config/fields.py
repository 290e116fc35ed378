"""How a dataclass field becomes a documented flag."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

REQUIRED: Any = dataclasses.MISSING


def flag(
    default: Any,
    help: str,
    *,
    choices: Sequence[str] | None = None,
    minimum: float | None = None,
    maximum: float | None = None,
    unset: str | None = None,
    aliases: Sequence[str] = (),
    positional: bool = False,
    trajectory: bool = False,
) -> Any:
    """A field `some_name` that is also the flag `--some-name` and the YAML key of either spelling.

    Its type may be bool, int, float, str or tuple[X, ...], each optionally `| None`. `help` is one
    sentence, and `unset` says what a default of None means. A `trajectory` field shapes the
    weights, so it cannot change when a run is continued. A field whose type is another such
    dataclass needs no `flag`: its fields join the same flat command line.
    """
    metadata = {
        "help": help,
        "choices": choices,
        "minimum": minimum,
        "maximum": maximum,
        "unset": unset,
        "aliases": tuple(aliases),
        "positional": positional,
        "trajectory": trajectory,
    }
    return dataclasses.field(default=default, metadata=metadata)
