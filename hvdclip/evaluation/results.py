"""Writes the files that `eval`, `probe` and `embed` leave behind."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hvdclip.atomic import atomic_path
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError
from hvdclip.runs.files import retry_on_outage

FORMAT_VERSION = 1

Result = dict[str, Any]


def check_writable(
    path: Path, *, folder: bool = False, flag: str = "--output", inputs: Iterable[object] = ()
) -> None:
    """Before the work, and without leaving anything. Texts among `inputs` may name other files."""
    names = (name.strip() for x in inputs if isinstance(x, str) for name in x.split("::"))
    if any(os.path.realpath(name) == os.path.realpath(path) for name in names):
        raise UserError(f"{flag} {path} would replace a file that the job needs. Choose another.")
    nearest = next(x for x in (path, *path.absolute().parents) if x.exists())
    needs_folder = folder or nearest != path
    if nearest.is_dir() != needs_folder or not os.access(nearest, os.W_OK):
        kind = "folder" if folder else "file"
        raise UserError(f"cannot write the {kind} {path}. Choose another {flag}.")


def make_folder(work: SharedWork, folder: Path) -> None:
    """Every worker must call it. A host makes it once, since later it may only be away."""

    def make() -> None:
        retry_on_outage(folder, lambda: folder.mkdir(parents=True, exist_ok=True))

    host = work.group.run_on_rank0(socket.gethostname, "results.host")
    work.once(
        f"results.folder.{host}.{folder}", lambda: work.group.run_on_rank0(make, "results.folder")
    )


def publish(path: Path, content: bytes | Callable[[], Iterable[bytes]]) -> None:
    """A crash leaves the old file or the new one. A function gives the content in pieces."""

    def fill(target: Path) -> None:
        with target.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content())

    def write() -> None:
        if path.exists() and not path.is_file():  # Such as /dev/stdout.
            fill(path)
            return
        with atomic_path(path.resolve()) as temporary:
            fill(temporary)

    retry_on_outage(path, write)


def write_json(path: Path, content: Any) -> None:
    publish(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())


def write_beside(work: SharedWork, output: Path | None, kind: str, content: Any) -> dict[str, str]:
    """Rank 0 writes NAME.KIND.json; the result names it. Every worker must call it."""
    if output is None:
        return {}
    path = output.with_suffix(f".{kind}.json")
    work.group.run_on_rank0(lambda: write_json(path, content), f"results.{kind}")
    return {f"{kind}_file": path.name}
