"""Finds the folder from which a run's relative paths start, for a job that starts in another.

The job works in that folder. Rewriting the stored paths would not be enough, since a table may
hold relative paths too, and a plugin may be imported from there.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hvdclip.elastic import environment
from hvdclip.errors import UserError

_MODELS = ("model", "pretrained", "distill_model", "distill_pretrained")
_SOURCES = ("train_data", "val_data", "zeroshot_data", "probe_train_data", "probe_test_data")
_FILES = ("media_root", "classnames", "templates")


def find_working_folder(
    run: Path, identity: Mapping[str, Any], stored: Mapping[str, Any], *, needs_data: bool
) -> Path | None:
    """None for the process's own. `stored` holds the run's settings."""
    here, place = Path.cwd(), Path(stored["logs"], stored["name"])
    recorded = [Path(identity["working_folder"])] if "working_folder" in identity else []
    # A run that was moved with its project, or that recorded no folder, is still at `place` in it.
    around = Path(os.path.abspath(run)).parents[len(place.parts) - 1 :][:1]
    fitting = [x for x in (*recorded, here, *around) if (x / place).resolve() == run.resolve()]
    spec = str(stored["train_data"])
    must_see_data = needs_data and not environment.job_has_begun()  # Later it may only be away.
    folders = fitting or [here, *recorded]
    for folder in folders:
        if folder.is_dir() and (not must_see_data or _holds(folder, spec)):
            return None if folder.samefile(here) else folder
    raise UserError(
        f"{run} trains on {spec}, which is not in {folders[0]}. Add --train-data with the path "
        "that it has now."
    )


@contextlib.contextmanager
def working_in(folder: Path | None) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if folder is not None:
            undo.callback(os.chdir, Path.cwd())
            os.chdir(folder)
        yield


def with_absolute_paths(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The paths that the user has just typed start where they were typed."""
    changed = {x: str(Path(flags[x]).absolute()) for x in ("logs", "resume")}
    changed |= {x: _absolute_model(flags[x]) for x in _MODELS if flags.get(x)}
    changed |= {x: _absolute_data(flags[x]) for x in (*_SOURCES, *_FILES) if flags.get(x)}
    return dict(flags) | changed


def _absolute_model(spec: str) -> str:
    path = re.sub(r"^(local-dir|hf):", "", spec)
    return spec.removesuffix(path) + str(Path(path).absolute()) if os.path.exists(path) else spec


def _absolute_data(spec: str | Mapping[str, str]) -> Any:
    if not isinstance(spec, str):
        return {name: _absolute_data(x) for name, x in spec.items()}
    return "::".join(os.path.join(Path.cwd(), x) if _is_relative(x) else x for x in _parts(spec))


def _holds(folder: Path, spec: str) -> bool:
    """By each path's first name, since the rest may be a pattern."""
    firsts = (Path(x).parts[:1] for x in _parts(spec) if _is_relative(x))
    patterns = (re.sub(r"[*?\[{].*", "*", name) for first in firsts for name in first)
    return all(glob.glob(x, root_dir=folder) for x in patterns)


def _parts(spec: str) -> list[str]:
    return [x.strip() for x in spec.split("::")]


def _is_relative(part: str) -> bool:
    """Addresses, plugins and the names of Python objects are no paths."""
    return bool(part) and not re.match(r"[/~<]|[\w.+-]+:", part)
