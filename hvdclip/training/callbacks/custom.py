"""Users' own callbacks."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from hvdclip.distributed.discovery import alone
from hvdclip.errors import UserError
from hvdclip.runs.layout import Record
from hvdclip.training.callbacks.base import Callback
from hvdclip.training.modes import modes_restored
from hvdclip.training.state import TrainState

_EVENTS = ("on_step", "on_evaluation")


class CustomCallback(Callback):
    """A function of each step's record, or an object with `on_step` or `on_evaluation`."""

    def __init__(self, given: Any) -> None:
        given = given() if isinstance(given, type) else given
        self._functions = {x: getattr(given, x) for x in _EVENTS if hasattr(given, x)}
        unknown = [x for x in dir(given) if x.startswith("on_") and x not in _EVENTS]
        if unknown or not (self._functions or callable(given)):
            has = f"has {unknown[0]}, which would never be called" if unknown else "is no function"
            raise UserError(
                f"the callback {type(given).__name__} {has}. Give a function of a step's record, "
                "or an object with on_step(record) or on_evaluation(record)."
            )
        self._functions = self._functions or {"on_step": given}

    def prepare(self, state: TrainState) -> None:
        self._model, self._parameters = state.model, list(state.model.parameters())

    def on_step(self, record: Record) -> None:
        self._call(self._functions.get("on_step"), record)

    def on_evaluation(self, record: Record) -> None:
        self._call(self._functions.get("on_evaluation"), record)

    def _call(self, function: Callable[[Record], Any] | None, record: Record) -> None:
        if function is None:
            return
        trained = [x.requires_grad for x in self._parameters]
        # A loss that it calls must not wait for the other workers.
        with alone(), modes_restored(self._model):
            function(copy.deepcopy(record))
        if trained != [x.requires_grad for x in self._parameters]:
            raise UserError(
                "a callback froze or unfroze a parameter, but callbacks run on one worker and must "
                "change nothing. Train each stage in a call of its own, with another name."
            )
