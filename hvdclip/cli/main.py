"""Picks the command, and turns every deliberate stop into one message and an exit code."""

from __future__ import annotations

import importlib
import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

from hvdclip.errors import JobStop, unknown_name

# Each command is the module of its name here. Its docstring is its help, and its
# `main(words) -> int` imports nothing heavy until the flags have been parsed.
COMMANDS = {
    "install-horovod": "Build Horovod against the installed torch.",
    "train": "Train a contrastive model, alone or under horovodrun.",
}


def main(words: Sequence[str]) -> int:
    """Run one command in this process. A `JobStop` is raised, not printed."""
    if not words or words[0] in ("-h", "--help"):
        print(_overview())
        return 0 if words else 2
    if words[0] == "--version":
        from importlib.metadata import version

        print("hvdclip", version("hvdclip"))
        return 0
    if words[0] not in COMMANDS:
        raise unknown_name("command", words[0], COMMANDS)
    module = importlib.import_module(f"hvdclip.cli.{words[0].replace('-', '_')}")
    return module.main(words[1:])


def run() -> NoReturn:
    """The program."""
    _log_to_stderr()
    try:
        code = main(sys.argv[1:])
    except JobStop as stop:
        print(f"hvdclip: {stop}", file=sys.stderr)
        code = stop.exit_code
    sys.exit(code)


def _overview() -> str:
    lines = [f"  {name:<17}{summary}" for name, summary in COMMANDS.items()]
    example = "Example:\n  hvdclip train --model tiny --train-data pairs.csv --epochs 1"
    ending = "`hvdclip COMMAND --help` lists a command's flags."
    return "\n".join(["usage: hvdclip COMMAND [flags]", "", *lines, "", example, "", ending])


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log = logging.getLogger("hvdclip")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
