"""Turns command-line words and YAML mappings into config dataclasses, and back."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import reprlib
import types
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from hvdclip.config.named_values import read_named
from hvdclip.config.yaml_files import read_yaml
from hvdclip.errors import UserError
from hvdclip.textfiles import MAX_LINE_LENGTH

Config = TypeVar("Config")

_BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(
    ["false", "no", "off", "0"], False
)
_MAX_NAME_BYTES = 255
_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel = 120, 2


@dataclasses.dataclass(frozen=True)
class Flag:
    """One leaf field of a config class."""

    name: str
    kind: type
    many: bool
    optional: bool
    default: Any
    metadata: Mapping[str, Any]
    words: tuple[str, ...] = ()
    """What it takes besides numbers."""

    @property
    def spelling(self) -> str:
        dashed = self.name.replace("_", "-")
        return dashed.upper() if self.metadata["positional"] else f"--{dashed}"

    def convert(self, value: Any) -> Any:
        """The typed and checked value. Raises ValueError with what was expected."""
        if value is None:
            if self.default is dataclasses.MISSING:
                raise ValueError("a value")
            return None if self.optional else self.default
        if self.metadata["named"]:
            return read_named(value, self._convert_one)
        if self.many and isinstance(value, dict) and self.name == "columns":
            value = [f"{role}={x or ''}" for role, names in value.items() for x in _listed(names)]
        if self.many:
            return tuple(map(self._convert_one, _listed(value)))
        return self._convert_one(value)

    def _convert_one(self, value: Any) -> Any:
        if isinstance(value, list | dict):
            raise ValueError("a single value (put text with brackets in quotes)")
        text = str(value)
        if self.kind is bool:
            if text.strip().lower() not in _BOOLEANS:
                raise ValueError("true or false")
            return _BOOLEANS[text.strip().lower()]
        if text in self.words:
            return text
        if self.kind is str:
            return self._checked_text(text)
        return self._convert_number(text)

    def _checked_text(self, text: str) -> str:
        choices, place = self.metadata["choices"], self.metadata["place"]
        if choices and text not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        if "\0" in text:
            raise ValueError("text without a null character")
        if len(text) > MAX_LINE_LENGTH and place != "source":
            raise ValueError(f"at most {MAX_LINE_LENGTH:,} characters")
        if place and not text.strip():
            raise ValueError("a name. If a shell variable gives it, check that it is set")
        raw = text.encode(errors="replace")
        if place == "path" and any(len(x) > _MAX_NAME_BYTES for x in raw.split(b"/")):
            raise ValueError(f"file names of at most {_MAX_NAME_BYTES} bytes")
        return text

    def _convert_number(self, text: str) -> float:
        low, high = self.metadata["minimum"], self.metadata["maximum"]
        low = -high if low is None else low
        expected = "a whole number" if self.kind is int else "a number"
        expected += f", at least {_spelled(low)} and at most {_spelled(high)}"
        expected += "".join(f", or {word}" for word in self.words)
        try:
            number = int(text) if text.isdecimal() else float(text)
        except ValueError:
            raise ValueError(expected) from None
        if not low <= number <= high or (self.kind is int and number != int(number)):
            raise ValueError(expected)
        return self.kind(number)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _spelled(limit: float) -> str:
    """As it can be typed."""
    short = f"{limit:g}"
    return short if float(short) == limit else str(limit)


@functools.cache
def _typed_fields(config_class: Any) -> list[tuple[dataclasses.Field[Any], Any]]:
    hints = typing.get_type_hints(config_class)
    return [(field, hints[field.name]) for field in dataclasses.fields(config_class)]


def flags_of(config_class: Any) -> Iterator[Flag]:
    for field, hint in _typed_fields(config_class):
        if dataclasses.is_dataclass(hint):
            yield from flags_of(hint)
            continue
        is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
        kind, *others = typing.get_args(hint) if is_union else [hint]
        optional = types.NoneType in others
        literals = (x for x in others if typing.get_origin(x) is typing.Literal)
        words = tuple(word for x in literals for word in typing.get_args(x))
        many = typing.get_origin(kind) is tuple
        kind = typing.get_args(kind)[0] if many else kind
        yield Flag(field.name, kind, many, optional, field.default, field.metadata, words)


def takes_names(config_class: Any, key: str) -> bool:
    """Whether this key, in any spelling, is that of a `named` flag."""
    flag = _flags_by_key(config_class).get(_field_name(key))
    return flag is not None and flag.metadata["named"]


def _flags_by_key(config_class: Any) -> dict[str, Flag]:
    flags = {flag.name: flag for flag in flags_of(config_class)}
    aliases = {_field_name(x): flag for flag in flags.values() for x in flag.metadata["aliases"]}
    return flags | aliases


def convert_values(config_class: Any, raw: Mapping[str, Any], origin: str = "") -> dict[str, Any]:
    """Typed values by field name, from keys in any spelling. `origin` prefixes a message."""
    flags = _flags_by_key(config_class)
    values: dict[str, Any] = {}
    for key, value in raw.items():
        flag = flags.get(_field_name(key))
        if flag is None:
            advice = suggestion(config_class, key)
            raise UserError(f"{origin}unknown setting {_BRIEF.repr(key)}. {advice}")
        if flag.name in values:
            raise UserError(f"{origin}{key!r} is given twice. Keep one.")
        try:
            values[flag.name] = flag.convert(value)
        except ValueError as expected:
            name, shown = key if origin else flag.spelling, _BRIEF.repr(value)
            raise UserError(f"{origin}{name} is {shown}, but needs {expected}.") from None
    return values


def suggestion(config_class: Any, mistyped: str) -> str:
    spellings = {flag.name: flag.spelling for flag in flags_of(config_class)}
    nearest = difflib.get_close_matches(_field_name(mistyped), spellings, n=1)
    return f"Did you mean {spellings[nearest[0]]}?" if nearest else "See --help for the flags."


def _field_name(key: str) -> str:
    return str(key).strip().lower().lstrip("-").replace("-", "_")


def build(config_class: type[Config], values: Mapping[str, Any]) -> Config:
    """The config with these typed values, and defaults for the rest."""
    arguments = {}
    for field, hint in _typed_fields(typing.cast(Any, config_class)):
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            arguments[field.name] = build(hint, values)
        elif field.name in values:
            arguments[field.name] = values[field.name]
        elif field.default is dataclasses.MISSING:
            missing = next(x for x in flags_of(config_class) if x.name == field.name)
            raise UserError(f"{missing.spelling} is required. {field.metadata['help']}")
    return config_class(**arguments)


def flat_values(config: Any) -> dict[str, Any]:
    """Every leaf value by field name, as plain data. The inverse of `build`."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            values |= flat_values(value)
        else:
            values[field.name] = list(value) if isinstance(value, tuple) else value
    return values


def read_settings(config_class: Any, path: str | Path) -> dict[str, Any]:
    """The typed values of a `--config` file."""
    raw = read_yaml(path, "the config file") or {}
    if not isinstance(raw, dict):
        raise UserError(f"{path} holds no settings. Write one `name: value` a line.")
    raw.pop("format_version", None)  # A run's own config.yaml carries one.
    values = convert_values(config_class, raw, f"{path}: ")
    flags = _flags_by_key(config_class)
    empty = (flags[_field_name(key)] for key, x in raw.items() if x is None)
    left_open = {x.name for x in empty if x.metadata["follows_model"]}
    return {name: x for name, x in values.items() if name not in left_open}


def with_config_file(config_class: Any, raw: Mapping[str, Any]) -> dict[str, Any]:
    """The typed values of `raw`, over those of the file that its `config` names."""
    own = {name: value for name, value in raw.items() if name != "config"}
    from_file = read_settings(config_class, raw["config"]) if "config" in raw else {}
    if {"steps", "epochs"} & own.keys():  # Two spellings of one setting, the run's length.
        from_file = {k: v for k, v in from_file.items() if k not in ("steps", "epochs")}
    return from_file | convert_values(config_class, own)
