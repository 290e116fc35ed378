"""Reads users' YAML files, within limits that keep a small file from growing without end."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from hvdclip.errors import UserError
from hvdclip.textfiles import read_text

_MAX_MB = 4
_MAX_DEPTH = 32
# These two count what an alias stands for each time that it is used.
_MAX_VALUES = 50_000
_MAX_CHARACTERS = 16 << 20
_NULLS = ("", "~", "null", "Null", "NULL")
_MERGE = "<<"


class _TooLarge(yaml.MarkedYAMLError):
    pass


class _TextLoader(yaml.BaseLoader):
    """Keeps scalars as typed, since YAML's guesses spoil `5e-4` and `007`."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = self._characters = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self._depth += 1
        self._count(mark, self._depth)
        node = super().compose_node(parent, index)
        self._count_content(node, mark, self._depth, with_children=is_alias)
        self._depth -= 1
        return node

    def _count(self, mark: Any, depth: int) -> None:
        self._values += 1
        if depth > _MAX_DEPTH:
            raise _TooLarge(problem=f"it nests over {_MAX_DEPTH} levels deep", problem_mark=mark)
        if self._values > _MAX_VALUES:
            problem = f"with its aliases written out, it holds over {_MAX_VALUES:,} values"
            raise _TooLarge(problem=problem, problem_mark=mark)

    def _count_content(self, node: Any, mark: Any, depth: int, *, with_children: bool) -> None:
        if isinstance(node, yaml.ScalarNode):
            self._characters += len(node.value)
            if self._characters > _MAX_CHARACTERS:
                problem = f"with its aliases written out, it is over {_MAX_CHARACTERS >> 20} MB"
                raise _TooLarge(problem=problem, problem_mark=mark)
        elif with_children:
            is_mapping = isinstance(node, yaml.MappingNode)
            for child in [x for pair in node.value for x in pair] if is_mapping else node.value:
                self._count(mark, depth + 1)
                self._count_content(child, mark, depth + 1, with_children=True)

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in _NULLS else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(None, None, "a name has brackets", key.start_mark)
            if key.value in seen:
                problem = f"{key.value:.80} appears twice"
                raise yaml.MarkedYAMLError(None, None, problem, key.start_mark)
            seen.add(key.value)
        own = super().construct_mapping(node, deep)
        bases = own.pop(_MERGE, [])
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                problem = f"{_MERGE} needs the alias of a mapping"
                raise yaml.MarkedYAMLError(None, None, problem, node.start_mark)
            own = base | own
        return own


def read_yaml(path: str | Path, what: str) -> Any:
    """Lists, dicts, strings and None. Pass each mapping of settings to `convert_values`."""
    text = read_text(path, what, max_mb=_MAX_MB)
    try:
        return yaml.load(text, Loader=_TextLoader)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        line = f", line {mark.line + 1}" if mark else ""
        remedy = (
            "Write only flags and their values."
            if isinstance(error, _TooLarge)
            else "Write one `name: value` a line, indent with spaces, and quote values that hold "
            "`: ` or brackets."
        )
        raise UserError(f"{path}{line}: {problem}. {remedy}") from None
