"""One worker's copy of an elastic state: its parts, and the snapshot of their last commit."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import Tensor

from hvdclip.elastic.parts import HandlerPart, OptimizerPart, Part, ValuePart, part_for
from hvdclip.elastic.replicas import DAMAGED, NEW
from hvdclip.elastic.values import independent_copy


class LocalState:
    """The parts are attributes of `owner`. Nothing here is a collective."""

    def __init__(
        self, owner: object, names: list[str], *, copy_weights: bool, frozen: Collection[str] = ()
    ) -> None:
        self._owner, self._copy_weights = owner, copy_weights
        self.parts: dict[str, Part] = {
            name: part_for(owner, name, copy_weights=copy_weights, frozen=frozen) for name in names
        }
        self.version = NEW
        self._sort_parts()
        self.take_snapshot()

    def replace_part(self, name: str) -> None:
        """The owner's attribute is a new object, which takes the old one's place as it is now."""
        old = self.parts.get(name)
        if isinstance(old, HandlerPart):
            old.handler.set_value(getattr(self._owner, name))
            return
        new = part_for(self._owner, name, copy_weights=self._copy_weights)
        if isinstance(old, ValuePart) and isinstance(new, ValuePart):
            return
        if old is not None:
            old.detach()
        self.parts[name], copied_weights = new, self._copy_weights
        self._sort_parts()
        if self._copy_weights != copied_weights:
            self.take_snapshot()
        elif not isinstance(new, HandlerPart):
            self._snapshot[name] = independent_copy(new.read(full=self._copy_weights))

    @property
    def has_uncommitted_step(self) -> bool:
        return any(part.stepped or part.stepping for part in self._optimizers)

    @property
    def cannot_roll_back(self) -> bool:
        """The weights have moved since the last commit, and there is no copy of them."""
        return self.has_uncommitted_step and not self._copy_weights

    def commit(self) -> None:
        self.version = max(self.version, 0) + 1
        self.take_snapshot()

    def roll_back(self) -> None:
        for part in self.parts.values():
            part.drop_unfinished_step()
        if self.cannot_roll_back:
            self.version = DAMAGED
        # A loaded tensor may become the live one, and the snapshot may be needed again.
        self.load(independent_copy(self._snapshot), full=self._copy_weights)
        for handler in self.handlers.values():
            handler.restore()
        self.adopt_loaded()

    def read(self, *, full: bool = True) -> dict[str, Any]:
        """Of the parts that have no handler. See `Part.small` for what is left without `full`."""
        return {name: part.read(full=full) for name, part in self._unhandled.items()}

    def load(self, state: dict[str, Any], *, full: bool) -> None:
        for name, part in self._unhandled.items():
            (part.load_full if full else part.load_small)(state[name])

    def reload(self) -> None:
        for part in self._unhandled.values():
            part.reload()

    def replicated(self, state: dict[str, Any]) -> dict[str, Tensor]:
        """The tensors of a full state that must be alike on all workers."""
        return {
            f"{name}.{key}": tensor
            for name, part in self._unhandled.items()
            for key, tensor in part.replicated(state[name]).items()
        }

    def adopt_loaded(self) -> None:
        """After any load. A handler may have replaced its value instead of changing it."""
        for name, handler in self.handlers.items():
            object.__setattr__(self._owner, name, handler.value)
        self.take_snapshot()

    def take_snapshot(self) -> None:
        self._snapshot = independent_copy(self.read(full=self._copy_weights))
        for handler in self.handlers.values():
            handler.save()
        for part in self._optimizers:
            part.stepped = part.stepping = False

    def _sort_parts(self) -> None:
        self.handlers = {k: x.handler for k, x in self.parts.items() if isinstance(x, HandlerPart)}
        self._unhandled = {k: x for k, x in self.parts.items() if k not in self.handlers}
        self._optimizers = [x for x in self.parts.values() if isinstance(x, OptimizerPart)]
        # A handler syncs from rank 0, which must therefore always be able to go back to a commit.
        self._copy_weights |= bool(self.handlers)
        for part in self._optimizers:
            part.one_step_a_commit = not self._copy_weights
