"""The state handlers that a program has registered with Horovod's `set_handler_registry`."""

from __future__ import annotations

import sys
from typing import Any

_REGISTRY = "horovod.torch.elastic.state"


def users_handler(value: Any) -> Any:
    """The handler that `TorchState` would make, or None where an `ElasticState` does its work."""
    if (stock := sys.modules.get(_REGISTRY)) is None:  # Then nobody has registered one.
        return None
    built_in = (stock.ModelStateHandler, stock.OptimizerStateHandler, stock.SamplerStateHandler)
    for kind, handler_class in stock.get_handler_registry():
        if isinstance(value, kind):
            return None if handler_class in built_in else handler_class(value)
    return None
