"""Tells the `val_data` of a Python call that lists several sets from one that is a dataset."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hvdclip.config.keywords import is_text, name_of
from hvdclip.config.named_values import UNNAMED, split_name
from hvdclip.config.plugins import names_plugin


def split_val_data(val_data: Any, *, for_own_module: bool) -> tuple[Any, dict[str, Any]]:
    """The value of the flag, and the user's own datasets by the name of their set."""
    if val_data is None or is_text(val_data) or _lists_sets(val_data, for_own_module):
        return val_data, {}
    sets = dict(val_data) if _maps_names(val_data) else {UNNAMED: val_data}
    own = {name: x for name, x in sets.items() if x is not None and not is_text(x)}
    return sets | {name: name_of(x) for name, x in own.items()}, own


def _lists_sets(value: Any, for_own_module: bool) -> bool:
    """A user's module may well read a list of texts, or of files, as its dataset."""
    if type(value) not in (list, tuple) or not value or not all(map(is_text, value)):
        return False
    if not for_own_module:
        return True
    words = [split_name(str(x)) for x in value]
    return any(name for name, _ in words) and all(names_plugin(spec) for _, spec in words)


def _maps_names(value: Any) -> bool:
    """A mapping that gives an item for a number is a dataset."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        return False
    if type(value).__getitem__ is dict.__getitem__:  # A defaultdict would make the item up.
        return True
    try:
        value[0]
    except Exception:
        return True
    return False
