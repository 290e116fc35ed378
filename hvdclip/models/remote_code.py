"""Keeps transformers, also inside open_clip, from downloading and running code unasked.

`trust_remote_code=False` covers a model's Python files, and only where we make the call ourselves.
Besides those, transformers loads compiled kernels from the Hub: by default as soon as a model
trains on CUDA, and whenever a config.json names one as its attention.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NoReturn

from hvdclip.errors import UserError

_KERNELS = "USE_HUB_KERNELS"


@contextlib.contextmanager
def remote_code(*, trusted: bool) -> Iterator[None]:
    """Build models within it. Even trusted, they get kernels only with `USE_HUB_KERNELS=YES`."""
    with contextlib.ExitStack() as undo:
        _set(undo, os.environ, _KERNELS, os.environ.get(_KERNELS, "NO") if trusted else "NO")
        if not trusted:
            from transformers import dynamic_module_utils
            from transformers.integrations import hub_kernels

            # Where a caller has not said whether to trust a model, it would ask on the terminal.
            _set(undo, vars(dynamic_module_utils), "TIME_OUT_REMOTE_CODE", 0)
            # The variable does not cover a kernel that is asked for by name.
            _set(undo, vars(hub_kernels), "get_kernel_hub", _refuse_kernel)
        yield


def _set(undo: contextlib.ExitStack, settings: Any, name: str, value: Any) -> None:
    if name in settings:
        undo.callback(settings.update, {name: settings[name]})
    else:
        undo.callback(settings.pop, name, None)
    settings[name] = value


def _refuse_kernel(name: str, *_: Any, **__: Any) -> NoReturn:
    raise UserError(
        f"this model would download and run the kernel {name}. To allow that, pass "
        "--trust-remote-code and set USE_HUB_KERNELS=YES"
    )
