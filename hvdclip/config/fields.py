"""How a dataclass field becomes a documented flag."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

REQUIRED: Any = dataclasses.MISSING

# The maximum of a number that names none. Whole numbers up to it fit in 64 bits.
LARGEST = 10**18
# The most that torch takes as a seed, and that sockets, locks and Gloo take as seconds.
MAX_SEED = 2**64 - 1
MAX_SECONDS = 10**9
# A rate or a norm, which must fit in float32 after AdamW has scaled it.
MAX_FACTOR = 1e30


def flag(
    default: Any,
    help: str,
    *,
    choices: Sequence[str] | None = None,
    minimum: float | None = None,
    maximum: float = LARGEST,
    place: Literal["source", "path"] | None = None,
    unset: str | None = None,
    aliases: Sequence[str] = (),
    positional: bool = False,
    trajectory: bool = False,
    named: bool = False,
    follows_model: bool = False,
) -> Any:
    """A field `some_name` that is also the flag `--some-name` and the YAML key of either spelling.

    Its type may be bool, int, float, str or tuple[X, ...], each optionally `| None`. A number
    may also take words, as `int | Literal["auto"]`. `help` is one
    sentence, and `unset` says what a default of None means. A `trajectory` field shapes the
    weights, so it cannot change when a run is continued. A field whose type is another such
    dataclass needs no `flag`: its fields join the same flat command line.

    A `place` cannot be empty, which would stand for the working folder. A "source" is data or a
    model in any spelling, and a "path" is one file or folder.

    A `named` field also takes several values as NAME=VALUE. Its type is
    `str | Mapping[str, str] | None`, and `named_values.by_name` reads it.

    Where the default `follows_model`, an empty value in a config file counts as not given.
    """
    metadata = {
        "help": help,
        "choices": choices,
        "minimum": minimum,
        "maximum": maximum,
        "place": place,
        "unset": unset,
        "aliases": tuple(aliases),
        "positional": positional,
        "trajectory": trajectory,
        "named": named,
        "follows_model": follows_model,
    }
    return dataclasses.field(default=default, metadata=metadata)
