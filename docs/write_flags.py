"""Writes flags.md from the commands' own help: `python docs/write_flags.py`."""

import argparse
import contextlib
from collections import defaultdict
from pathlib import Path
from unittest import mock

from hvdclip.cli.main import COMMANDS, main

INTRODUCTION = """# Flags

Every command takes `--config FILE.yaml`, whose keys are its flags without the leading dashes.
A flag on the command line beats the file. A switch has an opposite, such as `--no-siglip`. This
page is made from `hvdclip COMMAND --help` by `python docs/write_flags.py`.
Numbers, paths and YAML files have [limits](limits.md).
"""


def parser_of(command: str) -> argparse.ArgumentParser:
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        main([command, "--help"])
    return print_help.call_args.args[0]


def rows_of(command: str) -> list[str]:
    rows = []
    for action in parser_of(command)._actions:
        if action.dest in ("help", "config"):
            continue
        is_switch = isinstance(action, argparse.BooleanOptionalAction)
        names = action.option_strings[:: 2 if is_switch else 1]
        usage = " ".join(filter(None, [", ".join(names), action.metavar]))
        usage += " ..." if action.nargs in ("+", "*") else ""
        text = action.help.replace("%%", "%")
        ending = " (required)" if text.endswith("(required)") else " (default: "
        meaning, _, default = text.partition(ending)
        cells = [f"`{usage}`", meaning, default.removesuffix(")") or "required"]
        rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return rows


def page() -> str:
    commands_of = defaultdict(list)
    for command in COMMANDS:
        for row in rows_of(command):
            commands_of[row].append(command)
    sections = defaultdict(list)
    for row, commands in commands_of.items():
        sections[tuple(commands)].append(row)
    parts = [INTRODUCTION]
    for commands in sorted(sections, key=lambda x: (len(x) == 1, -len(x))):
        heading = ", ".join(f"`{command}`" for command in commands)
        table = ["| Flag | Meaning | Default |", "|---|---|---|", *sections[commands]]
        parts.append(f"## {heading}\n\n" + "\n".join(table) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("flags.md").write_text(page(), encoding="utf-8")
