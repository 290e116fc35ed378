"""The state of an elastic job: one definition for rollback, sync and the checkpoint."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from hvdclip.distributed.discovery import current_group
from hvdclip.distributed.horovod.names import State
from hvdclip.elastic.cursor import Cursor
from hvdclip.elastic.lifecycle import lifecycle
from hvdclip.elastic.local_state import LocalState
from hvdclip.elastic.pausing import pause
from hvdclip.elastic.position import position
from hvdclip.elastic.replicas import Repair
from hvdclip.elastic.sync import Synchronizer
from hvdclip.errors import UserError

_USUAL = ("model", "optimizer", "scaler", "cursor")


class ElasticState(State):
    """A `horovod.elastic` state whose commit copies no weights.

    Weights change only in the optimiser's step, which follows the step's last collective, so a
    failure finds them intact. That needs `commit()` after every step, with no collective between
    the two. For any other loop pass `copy_weights=True`, which takes real snapshots.

    Further keywords become attributes and part of the state: whatever `TorchState` takes. A handler
    of your own in Horovod's registry turns `copy_weights` on. `load_checkpoint(state)` is called
    on one worker if none is left with intact weights, or if their weights differ and no majority
    shows whose are right.
    """

    _pickles = True
    _frozen: Collection[str] = ()
    """Keys of the model's `state_dict` that are neither sent nor compared."""

    def __init__(
        self,
        model: nn.Module | None = None,
        optimizer: Optimizer | None = None,
        scaler: GradScaler | None = None,
        cursor: Cursor | None = None,
        *,
        copy_weights: bool = False,
        load_checkpoint: Callable[[ElasticState], None] | None = None,
        **others: Any,
    ) -> None:
        super().__init__(bcast_object=None, get_rank=None)
        self.model, self.optimizer, self.scaler = model, optimizer, scaler
        self.cursor = Cursor() if cursor is None else cursor
        for name, value in others.items():
            if hasattr(self, name) or name.startswith("_"):
                raise UserError(f"ElasticState uses the name {name!r} itself. Choose another.")
            setattr(self, name, value)
        usual = [x for x in _USUAL if getattr(self, x) is not None]
        self._local = LocalState(
            self, [*usual, *others], copy_weights=copy_weights, frozen=self._frozen
        )
        fall_back = functools.partial(load_checkpoint, self) if load_checkpoint else None
        self._synchronizer = Synchronizer(self._local, fall_back, pickles=self._pickles)

    def __setattr__(self, name: str, value: Any) -> None:
        """As in `TorchState`, a new model or sampler takes the old one's place, as it is now."""
        before, local = vars(self).get(name), vars(self).get("_local")
        super().__setattr__(name, value)
        if value is not before and local is not None and name in (*_USUAL, *local.parts):
            local.replace_part(name)

    def state_dict(self) -> dict[str, Any]:
        """Everything, by name. The tensors are the live ones."""
        return {name: part.full() for name, part in self._local.parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._local.parts.items():
            part.load_full(state[name])
        self._local.adopt_loaded()

    def commit(self) -> None:
        """Call it on every worker after each step, having moved the cursor: it may raise."""
        self.save()
        self.check_host_updates()

    def save(self) -> None:
        """The local half of a commit."""
        position.step = self.cursor.step
        position.updates += self._local.has_uncommitted_step
        self._local.commit()

    def check_host_updates(self) -> None:
        """The collective half: it raises on all workers if any is to join or leave."""
        pause()

    def on_hosts_updated(self, timestamp: int, update_res: int) -> None:
        lifecycle.on_hosts_updated(timestamp, update_res)

    def restore(self) -> None:
        """Go back to the last commit."""
        self._local.roll_back()

    def sync(self) -> None:
        """Give all workers the state of the intact one with the highest step. All must call it.

        Workers at that step compare checksums, and those in the minority take that state too.
        """
        self._synchronizer.sync(current_group())


class PickleFreeState(ElasticState):
    """For hvdclip's own commands, which unpickle nothing that comes over the network."""

    _pickles = False


def is_intact(state: ElasticState) -> bool:
    """Whether it is that of a committed step."""
    return state._local.version >= 0


def take_repairs(state: ElasticState) -> list[Repair]:
    """What the syncs since the last call have found."""
    repairs, state._synchronizer.repairs = state._synchronizer.repairs, []
    return repairs
