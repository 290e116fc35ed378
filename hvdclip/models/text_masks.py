"""Keeps a transformers text model from waiting for the device in every pass.

It asks the device whether a batch has any padding, so as to do without a mask if not. Here it gets
the host's answer instead. That must be the same one, since a mask decides which attention kernel
runs, and so what dropout draws. A mask made outside would miss a model's own sliding window.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

_is_padded = ContextVar("is_padded", default=True)


@contextlib.contextmanager
def masks_without_waits(device: torch.device, *, is_padded: bool = True) -> Iterator[None]:
    """For a forward pass on that device. Any other model that runs meanwhile is none the worse."""
    if device.type == "cpu" or "transformers.masking_utils" not in sys.modules:
        yield
        return
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as builders

    usual = {name: builders[name] for name in ("sdpa", "eager")}
    builders.update({name: _never_asking(build) for name, build in usual.items()})
    token = _is_padded.set(is_padded)
    try:
        yield
    finally:
        _is_padded.reset(token)
        for name, build in usual.items():
            del builders[name]  # That uncovers the registered one.
            if builders[name] is not build:
                builders[name] = build


@functools.cache  # A new function in every pass would be compiled again.
def _never_asking(build: Callable[..., Any]) -> Callable[..., Any]:
    def never_asking(*arguments: Any, **options: Any) -> Any:
        # Compiled code always has a mask, so that one version serves every batch.
        if not (torch.compiler.is_compiling() or _is_padded.get()):
            options["attention_mask"] = None
        elif options.get("attention_mask") is not None:
            options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        return build(*arguments, **options)

    return never_asking
