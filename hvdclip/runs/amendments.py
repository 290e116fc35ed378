"""Reads what a run's identity records of its amendments, and puts them into words."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

Amendment = dict[str, Any]


def amendments_of(identity: Mapping[str, Any]) -> list[Amendment]:
    """Oldest first. A branch has those of its checkpoint too."""
    return identity.get("amendments", [])


def digest_of_command(given: Mapping[str, Any]) -> str | None:
    """Of the flags as the user gave them, if they include `--amend`."""
    text = json.dumps(dict(given), sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16] if given.get("amend") else None


def was_amended_by(identity: Mapping[str, Any], command: str | None) -> bool:
    """A requeued job gives its command again, and must not take changed data for a new wish."""
    return command is not None and any(
        x.get("command") == command for x in amendments_of(identity)[-1:]
    )


def summary_of(amendment: Amendment) -> dict[str, Any]:
    """What its event and the status show."""
    return {x: amendment[x] for x in ("step", "changes", "lr_before", "lr_after")}


def flags_replaced_since(checkpoint: Mapping[str, Any], run: Mapping[str, Any]) -> dict[str, Any]:
    """The values that held at a checkpoint, if its run has been amended since. Both are given as
    their identities."""
    later = amendments_of(run)[len(amendments_of(checkpoint)) :]
    return later[0]["before"]["amendable_flags"] if later else {}


def describe_changes(changes: Mapping[str, Mapping[str, Any]]) -> str:
    return ", ".join(_describe(name, x["old"], x["new"]) for name, x in changes.items())


def _describe(name: str, old: Any, new: Any) -> str:
    if old == new:
        return f"the content of {new}"
    flag = name if name in ("samples", "arithmetic") else f"--{name.replace('_', '-')}"
    return f"{flag} from {'unset' if old is None else old} to {'unset' if new is None else new}"
