"""Reads versioned files, and waits for the storage while writing."""

from __future__ import annotations

import errno
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hvdclip.errors import JobStop, UserError
from hvdclip.outages import Result, wait_out

_LASTING = (errno.ENOSPC, errno.EDQUOT, errno.EPIPE, errno.ENAMETOOLONG)


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """A JSON object with a `format_version`. Raises OSError or ValueError if it is not one."""
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise ValueError("it has no format_version")
    if content["format_version"] > newest:
        raise UserError(
            f"{path} has format version {content['format_version']}, and this hvdclip reads up "
            f"to {newest}. Upgrade hvdclip."
        )
    return content


def retry_on_outage(what: str | Path, attempt: Callable[[], Result]) -> Result:
    """Calls `attempt` again while the storage is away, and then turns its failure into one message.

    Another worker would meet the same disk.
    """

    def may_pass(error: Exception) -> bool:
        return isinstance(error, OSError) and error.errno not in _LASTING

    try:
        return wait_out(attempt, may_pass)
    except OSError as error:
        raise JobStop(
            f"cannot write {what}: {error.strerror or error}. What was saved before is intact. "
            "Free some space or fix the storage, and give the same command again."
        ) from None
