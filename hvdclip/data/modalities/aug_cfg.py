"""Reads `--aug-cfg`, whose keys each modality chooses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hvdclip.config.key_values import KeyValue, key_values, regrouped
from hvdclip.errors import UserError


def settings_of(words: Sequence[str]) -> Iterator[KeyValue]:
    return key_values("--aug-cfg", regrouped(words), "'scale=(0.8, 1.0)'")


def checked_value(setting: KeyValue, check: Callable[[str, Any], Any], example: str) -> Any:
    """`check` gives the value to use, or raises ValueError or TypeError."""
    try:
        return check(setting.key, setting.value)
    except (ValueError, TypeError):
        raise UserError(
            f"--aug-cfg {setting.key} is {setting.text!r}, but needs a value like {example}."
        ) from None
