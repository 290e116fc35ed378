"""`torch.compile` for inputs whose rows and text lengths change, as they do with the workers.

Every use of the compiler's private names is here. `tests/models/test_compiling.py` tries each.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from hvdclip.models.memory import is_out_of_memory

_SETTINGS = {
    # Towers, locked blocks, and passes with and without a graph each need their own version of one
    # function. Past the usual 8 it would run uncompiled.
    "cache_size_limit": 64,
    # Compiled code would otherwise skip a hook that is added later.
    "skip_nnmodule_hook_guards": False,
}
# With this on a GPU, a layer norm is compiled again when its rows cross any of three thresholds.
_DEPENDS_ON_ROWS = "triton.mix_order_reduction"


def compile_tower(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles it for any rows and text lengths. Other sizes cost one more compilation to vary.

    So does a single row, which must not run uncompiled, since dropout would then draw other masks.
    """
    compiled = compile_function(forward, dynamic=None)

    def call(*arguments: Any, **options: Any) -> Any:
        let_sizes_vary(_tensors_in([arguments, options]))
        with compiled_pass():
            return compiled(*arguments, **options)

    return call


def compile_function(function: Callable[..., Any], *, dynamic: bool | None) -> Callable[..., Any]:
    """Call the result within `compiled_pass`, after `let_sizes_vary`."""
    from torch._inductor import list_options

    options: Any = {_DEPENDS_ON_ROWS: False} if _DEPENDS_ON_ROWS in list_options() else None
    return torch.compile(function, dynamic=dynamic, options=options)


def let_sizes_vary(tensors: Iterable[Tensor]) -> None:
    """Their rows, and the columns of token ids and masks.

    `dynamic=True` would also make variables of an image's sides, and would take sizes that happen
    to be equal in the first call for one variable.
    """
    for tensor in tensors:
        is_text = tensor.ndim == 2 and not tensor.is_floating_point()
        torch._dynamo.maybe_mark_dynamic(tensor, [0, 1] if is_text else 0)


@contextlib.contextmanager
def compiled_pass() -> Iterator[None]:
    try:
        with torch._dynamo.config.patch(_SETTINGS):
            yield
    except torch._dynamo.exc.BackendCompilerFailed as error:
        # The compiler times kernels on the device, and a smaller micro-batch may leave it room.
        if is_out_of_memory(error.inner_exception):
            raise error.inner_exception from None
        raise


def _tensors_in(tree: Any) -> Iterator[Tensor]:
    """Those with rows."""
    if isinstance(tree, Tensor) and tree.ndim:
        yield tree
    elif isinstance(tree, Mapping | tuple | list):
        for branch in tree.values() if isinstance(tree, Mapping) else tree:
            yield from _tensors_in(branch)
