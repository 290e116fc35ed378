"""The words of `--columns`."""

from __future__ import annotations

import re
from collections.abc import Iterable

from hvdclip.errors import UserError

ROLES = ("file", "caption", "label", "anchor", "positive", "negative", "score", "split", "id")
_REPEATABLE = ("caption", "negative")
# YAML and Python users write all the pairs in one string, and a column's name may hold spaces.
_NEXT_PAIR = re.compile(rf"[\s,]+(?=(?:{'|'.join(ROLES)})\s*=)")


def parse_columns(words: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """The names for each role that is given. `ROLE=` gives it none."""
    roles: dict[str, tuple[str, ...]] = {}
    for word in (pair for text in words for pair in _NEXT_PAIR.split(text)):
        role, equals, name = (part.strip() for part in word.partition("="))
        role = role.lower().removesuffix("s")
        if not equals or role not in ROLES:
            raise UserError(
                f"--columns has {word!r}. Write ROLE=NAME, where ROLE is one of {', '.join(ROLES)}."
            )
        names = tuple(dict.fromkeys(filter(None, [*roles.get(role, ()), name])))
        if len(names) > 1 and role not in _REPEATABLE:
            raise UserError(f"both {names[0]!r} and {name!r} are given as the {role}. Keep one.")
        roles[role] = names
    return roles
