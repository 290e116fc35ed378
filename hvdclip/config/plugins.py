"""Users' own code: named in a setting as `package.module:name`, or installed as a plugin."""

from __future__ import annotations

import importlib
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from hvdclip.errors import UserError

ENTRY_POINTS = "hvdclip.plugins"
_PLUGIN = re.compile(r"(?!hf:|timm:|pipe:)[A-Za-z_][\w.]*:[A-Za-z_]\w*")

_imported = False


def names_plugin(spec: str) -> bool:
    """Whether a model or data is given as `package.module:function`, and not as anything else."""
    return bool(_PLUGIN.fullmatch(spec)) and not os.path.exists(spec)


def load_plugin(kind: str, name: str) -> Any:
    """The module may lie in the working folder, as it may for `python -m hvdclip`."""
    module, _, attribute = name.partition(":")
    top = module.partition(".")[0]
    if not {"", os.getcwd()} & set(sys.path) and (
        os.path.exists(f"{top}.py") or os.path.isdir(top)
    ):
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"cannot load the {kind} {name!r}: {error}. Install it, or add it to PYTHONPATH."
        ) from None


def import_installed_plugins() -> None:
    """Imports each module that an installed package names as an entry point, so that it registers
    what it has. Every registry calls this before it looks a name up."""
    global _imported
    if _imported:
        return
    _imported = True  # Before the imports, since a plugin may itself look a name up.
    from importlib.metadata import entry_points

    # Sorted, so that every host registers them in one order.
    for entry in sorted(entry_points(group=ENTRY_POINTS), key=lambda x: (x.name, x.value)):
        try:
            entry.load()
        except Exception as error:
            _imported = False
            raise UserError(
                f"the plugin {entry.name} ({entry.value}) cannot be imported: {error}. "
                "Mend it, or uninstall its package."
            ) from None


class RegisteredNames(Sequence[str]):
    """A flag's choices, as a registry has them at the moment, and any `package.module:name`.

    `names` is the function that lists them. It is given as text because the registries import
    the configs.
    """

    def __init__(self, names: str) -> None:
        self._names = names

    def _now(self) -> list[str]:
        return load_plugin("registry", self._names)()

    def __getitem__(self, index: Any) -> Any:
        return self._now()[index]

    def __len__(self) -> int:
        return len(self._now())

    def __contains__(self, name: object) -> bool:
        return ":" in str(name) or name in self._now()
