"""Turns the words after `--` into the arguments with which each worker runs Python."""

from __future__ import annotations

import importlib.util
import itertools
import os
import re
import shutil
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from hvdclip.errors import UserError

_PYTHON = re.compile(r"python[\d.]*")
_PYTHON_OPTION = re.compile(r"-[bBOu]+|-[WX].+")
_USAGE = "Write `python SCRIPT [arguments]` or `python -m MODULE [arguments]`."
# The first registers the exit handler that must run after those of the libraries.
_PRELOADED = [
    "hvdclip.cli.main",
    "hvdclip.assembly.training",
    "horovod.torch",
    "open_clip",
]


def is_python(word: str) -> bool:
    """Whether the words that begin with this one are a script's, and not a command of ours."""
    return bool(_PYTHON.fullmatch(Path(word).name)) or word == sys.executable


def worker_arguments(words: Sequence[str]) -> list[str]:
    """The `arguments` of a `Launcher`, for `train …` or `python script.py …`.

    Raises `UserError` for another interpreter, or a script that is not there.
    """
    if not is_python(words[0]):
        return ["-m", "hvdclip", *words]
    _require_this_interpreter(words[0])
    options = list(itertools.takewhile(_PYTHON_OPTION.fullmatch, words[1:]))
    script = words[1 + len(options) :]
    if not script or list(script) == ["-m"]:
        raise UserError(f"`{' '.join(words)}` names nothing to run. {_USAGE}")
    if script[0] == "-m":
        _require_module(script[1])
    elif script[0].startswith("-"):
        raise UserError(f"workers cannot run Python with {script[0]}. {_USAGE}")
    elif not os.path.isfile(script[0]):
        raise UserError(f"there is no script {script[0]}. Give its path from {os.getcwd()}.")
    return [*options, "-m", "hvdclip.launcher.script", *script]


def agent_arguments(arguments: Sequence[str], warm_start: bool | None) -> list[str]:
    """Those of the process from which workers with `arguments` fork, and what it is to import.

    A script may set variables that a library reads on import, so it is warm only on request.
    """
    at = list(arguments).index("-m")
    is_warm = arguments[at + 1] == "hvdclip" if warm_start is None else warm_start
    return [*arguments[:at], "-m", "hvdclip.launcher.agent", *_PRELOADED * is_warm]


def _require_this_interpreter(word: str) -> None:
    major, minor = sys.version_info[:2]
    if word in ("python", f"python{major}", f"python{major}.{minor}"):
        return
    ours, theirs = Path(sys.executable), Path(shutil.which(word) or "")
    # Every virtual environment links to one file, so the folder tells them apart.
    if not (theirs.is_file() and theirs.samefile(ours) and theirs.parent.samefile(ours.parent)):
        raise UserError(
            f"{word} is not the Python that runs hvdclip, {ours}. Write `python` for this one, or "
            f"start the job with `{word} -m hvdclip`."
        )


def _require_module(name: str) -> None:
    """Imports nothing, since a package's import may be slow or start work."""
    if name == "hvdclip":
        raise UserError("put hvdclip's own command straight after `--`, as in `-- train …`.")
    top, *inner = name.split(".")
    spec = top and (PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top))
    for part in inner:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or []))
    if not spec:
        raise UserError(f"there is no module {name}. Install it, or start the job in its folder.")
