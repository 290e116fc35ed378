"""Notices hooks and adapters, which a forward pass that does not call the modules would skip.

torch has no public way to ask for hooks, and `named_modules` is too slow to call on every pass.
So this reads `_modules`, `_parameters` and the dicts of hooks, as `Module.__call__` does.
"""

from __future__ import annotations

import inspect
import itertools
import operator
from collections.abc import Collection
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_own_hooks = operator.itemgetter(*_HOOKS)
_children = operator.itemgetter("_modules")
_global_hooks = operator.attrgetter(*(f"_global{name}" for name in _HOOKS))
_LIBRARIES = ("torch.nn.modules.", "open_clip.")


class Watch:
    """Remembers `network` as it was built, but for those of its children that it is to `skip`."""

    def __init__(self, network: nn.Module, skip: Collection[nn.Module]) -> None:
        below = (x for child in network.children() if child not in skip for x in child.modules())
        self._modules = modules = [network, *below]
        methods = {kind: _methods_of(kind) for kind in set(map(type, modules))}
        self._methods = [(kind, *x) for kind, own in methods.items() for x in own.items()]
        self._kinds = list(map(type, modules))
        self._children = [dict(_children(vars(x))) for x in modules]
        self._names = [frozenset(methods[kind]) for kind in self._kinds]
        self._dropouts = [x for x in modules if isinstance(x, nn.Dropout)]
        self._is_stock = all(map(_is_stock, methods))

    def change(self) -> str | None:
        """What stands in the way at this moment, in words."""
        if any(_global_hooks(torch_module)):
            return "a global module hook"
        if not self._is_stock or any(getattr(x, name) is not was for x, name, was in self._methods):
            return "a class that is not open_clip's or torch's own"
        if any(x.p for x in self._dropouts):
            return "dropout"
        # Attribute access on a module is slow, and a ViT-B has hundreds of them.
        states = list(map(vars, self._modules))
        if any(itertools.chain.from_iterable(map(_own_hooks, states))):
            return "a hook"
        kinds, children = list(map(type, self._modules)), list(map(_children, states))
        if kinds != self._kinds or children != self._children:
            return "an adapter"
        if not all(x.keys().isdisjoint(y) for x, y in zip(states, self._names, strict=True)):
            return "a patched method"
        weights = [x for state in states for x in state["_parameters"].values() if x is not None]
        # A tensor's hook would miss what is added straight into its gradient.
        if any(type(x) is not nn.Parameter or x._backward_hooks for x in weights):
            return "a weight with a hook or of another class"
        return None


def _methods_of(kind: type) -> dict[str, Any]:
    own = (name for name, x in vars(kind).items() if inspect.isfunction(x))
    return {name: getattr(kind, name) for name in ("forward", *own) if not name.startswith("__")}


def _is_stock(kind: Any) -> bool:
    """A function's globals tell where it was written, whatever `functools.wraps` has copied."""
    home = getattr(kind.forward, "__globals__", {}).get("__name__", "")
    return kind.__module__.startswith(_LIBRARIES) and home.startswith(_LIBRARIES)
