"""Users' own code, named in a setting as `package.module:name`."""

from __future__ import annotations

import importlib
from typing import Any

from hvdclip.errors import UserError


def load_plugin(kind: str, name: str) -> Any:
    module, _, attribute = name.partition(":")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"cannot load the {kind} {name!r}: {error}. Install it, or add it to PYTHONPATH."
        ) from None
