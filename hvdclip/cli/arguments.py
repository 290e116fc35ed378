"""Parses one command's words into its config dataclass."""

from __future__ import annotations

import argparse
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from hvdclip.config import parsing
from hvdclip.config.named_values import split_name
from hvdclip.config.plugins import RegisteredNames
from hvdclip.errors import UserError
from hvdclip.launcher.command import is_python

_NEGATIVE = re.compile(r"-([\d.]+e[-+]?\d+|inf|nan)", re.IGNORECASE)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


class _ExtendNamed(argparse.Action):
    """A repeated flag adds its named values. One without a name replaces an earlier such one."""

    def __call__(
        self, parser: Any, namespace: Any, values: Any, option_string: str | None = None
    ) -> None:
        earlier = getattr(namespace, self.dest, [])
        if any(split_name(x)[0] is None for x in values):
            earlier = [x for x in earlier if split_name(x)[0] is not None]
        setattr(namespace, self.dest, [*earlier, *values])


def parse(
    command: str,
    about: str | None,
    config_class: type[parsing.Config],
    words: Sequence[str],
    advice: Mapping[str, str | None] | None = None,
) -> parsing.Config:
    return parsing.build(config_class, given_values(command, about, config_class, words, advice))


def given_values(
    command: str,
    about: str | None,
    config_class: Any,
    words: Sequence[str],
    advice: Mapping[str, str | None] | None = None,
) -> dict[str, Any]:
    """Without any default. Flags beat `--config` wherever it stands.

    `advice` holds other tools' flags: what to say about each, or None to accept and ignore it.
    """
    advice = advice or {}
    parser = _Parser(
        prog=f"hvdclip {command}",
        usage=_usage(command, config_class),
        description=about,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="A YAML file that sets any of this command's flags. (default: none)",
    )
    for flag in parsing.flags_of(config_class):
        _register(parser, flag)
    words = [x for x in words if advice.get(x, "") is not None]
    given, unknown = parser.parse_known_intermixed_args(_joined_to_their_flags(words))
    if unknown:
        word = unknown[0].partition("=")[0]
        if not word.startswith("-"):
            raise UserError(f"unexpected word {unknown[0]!r}. Quote a value that holds spaces.")
        raise UserError(
            f"unknown flag {word}. {advice.get(word) or parsing.suggestion(config_class, word)}"
        )
    raw = {name: value for name, value in vars(given).items() if value not in (None, [])}
    return parsing.with_config_file(config_class, raw)


def _joined_to_their_flags(words: Sequence[str]) -> list[str]:
    """argparse would take negative numbers such as -1e-3 and -inf for flags."""
    joined: list[str] = []
    for word in words:
        if joined and re.fullmatch(r"--[\w-]+|-np", joined[-1]) and _NEGATIVE.fullmatch(word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _usage(command: str, config_class: Any) -> str:
    needed = [
        flag.spelling if flag.metadata["positional"] else f"{flag.spelling} {flag.name.upper()}"
        for flag in parsing.flags_of(config_class)
        if flag.default is dataclasses.MISSING
    ]
    return " ".join(["hvdclip", command, *needed, "[flags]"])


def describe_default(flag: parsing.Flag) -> str:
    if flag.default is dataclasses.MISSING:
        return "required"
    if flag.default is None or flag.default == ():
        return f"default: {flag.metadata['unset'] or 'none'}"
    if flag.kind is bool:
        return f"default: {'on' if flag.default else 'off'}"
    return f"default: {' '.join(map(str, flag.default)) if flag.many else flag.default}"


def _register(parser: argparse.ArgumentParser, flag: parsing.Flag) -> None:
    text = f"{flag.metadata['help']} ({describe_default(flag)})".replace("%", "%%")
    if flag.metadata["positional"]:
        count = "*" if flag.many else "?"
        parser.add_argument(flag.name, nargs=count, default=None, metavar=flag.spelling, help=text)
        return
    options: dict[str, Any]
    if flag.kind is bool:
        options = {"action": argparse.BooleanOptionalAction}
    elif flag.metadata["named"]:
        options = {"action": _ExtendNamed, "nargs": "+", "metavar": "TEXT"}
    else:
        choices = flag.metadata["choices"]
        choices = None if isinstance(choices, RegisteredNames) else choices  # Help must be quick.
        placeholder = {int: "N", float: "X"}.get(flag.kind, "TEXT")
        options = {
            "nargs": "+" if flag.many else None,
            "metavar": "|".join(choices) if choices else placeholder,
        }
    names = [flag.spelling, *flag.metadata["aliases"]]
    parser.add_argument(*names, dest=flag.name, help=text, **options)


def split_at_command(
    name: str, words: Sequence[str], commands: Sequence[str]
) -> tuple[Sequence[str], Sequence[str]]:
    """A command's own words, and those after `--`: one of `commands`, or Python and a script."""

    def can_be_run(word: str) -> bool:
        return word in commands or is_python(word)

    starts = (word == "--" if "--" in words else can_be_run(word) for word in words)
    at = next((i for i, is_start in enumerate(starts) if is_start), len(words))
    own, command = words[:at], words[at + ("--" in words) :]
    if not {"-h", "--help"} & set(own) and not (command and can_be_run(command[0])):
        raise UserError(
            f"end `hvdclip {name}` with `--` and the command to run: {', '.join(commands)}, "
            "or python and a script."
        )
    return own, command
