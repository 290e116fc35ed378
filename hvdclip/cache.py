"""Where hvdclip keeps what it can make again: wheels, indexes, features."""

from __future__ import annotations

import os
from pathlib import Path

from hvdclip.errors import UserError


def cache_folder(kind: str) -> Path:
    """`$HVDCLIP_CACHE/<kind>`, by default under `~/.cache/hvdclip`. It is created if missing."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hvdclip"
    folder = Path(os.environ.get("HVDCLIP_CACHE") or default) / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot create the cache folder {folder}: {error.strerror}. "
            "Set HVDCLIP_CACHE to a folder that you can write."
        ) from None
    return folder
