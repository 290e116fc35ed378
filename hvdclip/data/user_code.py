"""A user's function in a registry: how it is checked, keys a cache and reaches a process."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import marshal
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from hvdclip.errors import UserError


def check_name(kind: str, name: object, taken: Collection[str]) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise UserError(
            f'register_{kind} needs a name in lower case, as in @register_{kind}("my_{kind}", ...).'
        )
    if name in taken:
        raise UserError(f"the {kind} name {name!r} is hvdclip's own. Choose another.")


def as_strings(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def code_digest(function: Callable[..., Any]) -> str:
    """Changes with the function's file, its own code, and the values that it has captured."""
    if not inspect.isfunction(function):
        raise UserError(f"{function!r} is no plain function. Register one written with def.")
    file = Path(inspect.getfile(inspect.unwrap(function)))
    # Without addresses, so that every worker finds the same digest.
    captured = re.sub(r" at 0x\w+", "", repr([function.__qualname__, *_captured(function)]))
    digest = hashlib.sha256(captured.encode())
    # A notebook's cell has no file.
    digest.update(file.read_bytes() if file.is_file() else marshal.dumps(function.__code__))
    return digest.hexdigest()[:32]


def _captured(function: Any) -> Iterator[Any]:
    yield function.__defaults__, function.__kwdefaults__
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # A variable that is assigned only later.
            yield cell.cell_contents


class UserFunction:
    """Holds a function, and takes it to an indexing process even from a script or a notebook.

    pickle would send its name alone, which only a module's function can be found by.
    """

    def __init__(self, function: Callable[..., Any], digest: str | None = None) -> None:
        self.function, self._digest = function, digest or code_digest(function)

    def __repr__(self) -> str:
        """It keys the indexes and the features that the function had a part in."""
        return f"<function {self._digest}>"

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return _received, (cloudpickle.dumps(self.function), self._digest)


def _received(pickled: bytes, digest: str) -> UserFunction:
    import cloudpickle

    return UserFunction(cloudpickle.loads(pickled), digest)
