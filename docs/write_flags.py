"""Writes flags.md from the commands' own help: `python docs/write_flags.py`."""

import argparse
import contextlib
from collections import defaultdict
from pathlib import Path
from unittest import mock

from hvdclip.cli.main import COMMANDS, main

INTRODUCTION = """# Flags

This page lists the flags of every command, as `hvdclip COMMAND --help` does. You can also put flags
into a YAML file without their leading dashes, and pass that file to any command with
`--config run.yaml`:

```yaml
model: ViT-B-32
train-data: pairs.csv
epochs: 10
siglip: true
```

A flag on the command line overrides the file. Every switch has an opposite, such as `--no-siglip`.
In Python, `--train-data` is the keyword `train_data`. Numbers, paths and YAML files have
[limits](limits.md#limits-on-flags). `python docs/write_flags.py` generates this page.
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


def table(rows: list[str]) -> str:
    return "\n".join(["| Flag | Meaning | Default |", "|---|---|---|", *rows]) + "\n"


def listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def page() -> str:
    """Each command's own flags, and then those that several commands share."""
    commands_of = defaultdict(list)
    for command in COMMANDS:
        for row in rows_of(command):
            commands_of[row].append(command)
    sections = defaultdict(list)
    for row, commands in commands_of.items():
        sections[tuple(commands)].append(row)
    shared = sorted((x for x in sections if len(x) > 1), key=len, reverse=True)
    titles = {commands: f"Shared by {listed(list(commands))}" for commands in shared}
    parts = [INTRODUCTION]
    for command, summary in COMMANDS.items():
        parts += [f"## hvdclip {command}\n", f"{summary}\n", table(sections[command,])]
        links = [
            f"- [{title}](#{title.lower().replace(',', '').replace(' ', '-')})\n"
            for commands, title in titles.items()
            if command in commands
        ]
        if links:
            parts += [f"`{command}` also takes the flags in these sections:\n", "".join(links)]
    for commands, title in titles.items():
        parts += [f"## {title}\n", table(sections[commands])]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("flags.md").write_text(page(), encoding="utf-8")
