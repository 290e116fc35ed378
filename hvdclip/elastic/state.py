"""The state of an elastic job: one definition for rollback, sync and the checkpoint."""

from __future__ import annotations

import logging
import socket
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from hvdclip.distributed.discovery import current_group
from hvdclip.distributed.group import Group
from hvdclip.distributed.horovod.names import State
from hvdclip.distributed.transfer import broadcast_tree
from hvdclip.elastic.cursor import Cursor
from hvdclip.elastic.lifecycle import lifecycle
from hvdclip.elastic.parts import HandlerPart, OptimizerPart, ValuePart, part_for
from hvdclip.elastic.pausing import pause
from hvdclip.elastic.position import position
from hvdclip.elastic.replicas import DAMAGED, NEW, Election, Repair, checksum, distance, elect
from hvdclip.elastic.values import independent_copy, pickle_objects, unpickle_objects
from hvdclip.errors import UserError

log = logging.getLogger(__name__)

_USUAL = ("model", "optimizer", "scaler", "cursor")


class ElasticState(State):
    """A `horovod.elastic` state whose commit copies no weights.

    Weights change only in the optimiser's step, which follows the step's last collective, so a
    failure finds them whole. That needs `commit()` after every step, with no collective between
    the two. For any other loop pass `copy_weights=True`, which takes real snapshots.

    Further keywords become attributes and part of the state: whatever `TorchState` takes. A handler
    of your own in Horovod's registry turns `copy_weights` on. `load_checkpoint(state)` is called
    on one worker if none is left with whole weights, or if their weights differ and no majority
    shows whose are right.
    """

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
        self._copy_weights = copy_weights
        self._parts = {x: part_for(self, x, copy_weights=copy_weights) for x in [*usual, *others]}
        self._sort_parts()
        self._load_checkpoint = load_checkpoint
        self._standing = NEW
        self._repairs: list[Repair] = []
        self._remember()

    def __setattr__(self, name: str, value: Any) -> None:
        """As in `TorchState`, a new model or sampler takes the old one's place, as it is now."""
        before = vars(self).get(name)
        super().__setattr__(name, value)
        if value is before or "_parts" not in vars(self) or name not in (*_USUAL, *self._parts):
            return
        old = self._parts.get(name)
        if isinstance(old, HandlerPart):
            old.handler.set_value(value)
            return
        new = part_for(self, name, copy_weights=self._copy_weights)
        if isinstance(old, ValuePart) and isinstance(new, ValuePart):
            return
        if old is not None:
            old.detach()
        self._parts[name], copied_weights = new, self._copy_weights
        self._sort_parts()
        if self._copy_weights != copied_weights:
            self._remember()
        elif not isinstance(new, HandlerPart):
            self._snapshot[name] = independent_copy(new.read(whole=self._copy_weights))

    def _sort_parts(self) -> None:
        self._handlers = {
            k: x.handler for k, x in self._parts.items() if isinstance(x, HandlerPart)
        }
        self._own = {k: x for k, x in self._parts.items() if k not in self._handlers}
        self._optimizers = [x for x in self._parts.values() if isinstance(x, OptimizerPart)]
        # A handler syncs from rank 0, which must therefore always be able to go back to a commit.
        self._copy_weights |= bool(self._handlers)
        for part in self._optimizers:
            part.one_step_a_commit = not self._copy_weights

    def state_dict(self) -> dict[str, Any]:
        """Everything, by name. The tensors are the live ones."""
        return {name: part.whole() for name, part in self._parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts.items():
            part.load_whole(state[name])
        self._adopt_handlers_values()
        self._remember()

    def commit(self) -> None:
        """Call it on every worker after each step, having moved the cursor: it may raise."""
        self.save()
        self.check_host_updates()

    def save(self) -> None:
        """The local half of a commit."""
        self._standing = max(self._standing, 0) + 1
        position.step = self.cursor.step
        position.updates += self._has_uncommitted_step()
        self._remember()

    def check_host_updates(self) -> None:
        """The collective half: it raises on all workers if any is to join or leave."""
        pause()

    def on_hosts_updated(self, timestamp: int, update_res: int) -> None:
        lifecycle.on_hosts_updated(timestamp, update_res)

    def restore(self) -> None:
        """Go back to the last commit."""
        for part in self._parts.values():
            part.drop_unfinished_step()
        if not self._copy_weights and self._has_uncommitted_step():
            self._standing = DAMAGED
        # A loaded tensor may become the live one, and the snapshot may be needed again.
        self._load(independent_copy(self._snapshot), whole=self._copy_weights)
        for handler in self._handlers.values():
            handler.restore()
        self._adopt_handlers_values()
        self._remember()

    def sync(self) -> None:
        """Give all workers the state of the intact one with the highest step. All must call it.

        Workers at that step compare checksums, and those in the minority take that state too.
        """
        group = current_group()
        if self._has_uncommitted_step() and not self._copy_weights and self._standing != NEW:
            self._standing = DAMAGED
        compares = group.size > 1 and self._standing >= 0
        mine = [self._standing, checksum(self._replicated(self._read())) if compares else 0]
        standings, checksums = zip(*group.gather_integers(mine, "sync.standings"), strict=True)
        election = elect(_up_to_rank_0(standings) if self._handlers else standings, checksums)
        if election.standing == DAMAGED:
            self._fall_back(on_this_worker=group.rank == election.source)
        if group.rank in election.differing and not election.tied:
            self._standing = DAMAGED  # It must not become the source if this sync is cut short.
        # Nothing is loaded until all has arrived, so a source's death leaves receivers whole.
        receivers = election.behind + election.differing
        whole: Any = None
        if group.size > 1 and receivers:
            whole = self._send(group, election.source, receivers, whole=True)
            if election.differing and self._report(group, election, whole).went_back:
                self._standing = DAMAGED if group.rank in election.tied else self._standing
                return self.sync()
        others = set(range(group.size)) - {election.source, *receivers}
        small: Any = self._send(group, election.source, others, whole=False) if others else None
        if group.rank == election.source:
            for part in self._own.values():
                part.reload()
        else:
            self._load(small if whole is None else whole, whole=whole is not None)
        for handler in self._handlers.values():
            handler.sync()
        self._adopt_handlers_values()
        self._standing = max(election.standing, 0)
        self._remember()

    def _send(self, group: Group, source: int, receivers: Collection[int], *, whole: bool) -> Any:
        """The source's state on the receivers, and None on the others."""
        kinds = {name: type(part).__name__ for name, part in self._parts.items()}
        sent = [kinds, self._encode(self._read(whole=whole))] if group.rank == source else None
        received = broadcast_tree(group, sent, source, keep=group.rank in receivers)
        if received is None:
            return None
        if unlike := sorted({name for name, _ in kinds.items() ^ received[0].items()}):
            raise UserError(
                f"the state's {unlike[0]} is another kind of object on rank {source} than on rank "
                f"{group.rank}. Give every worker one before training, so that a joiner has it too."
            )
        return self._decode(received[1])

    def _encode(self, state: dict[str, Any]) -> Any:
        return pickle_objects(state)

    def _decode(self, received: Any) -> dict[str, Any]:
        return unpickle_objects(received)

    def _adopt_handlers_values(self) -> None:
        """A handler may replace its value instead of changing it."""
        for name, handler in self._handlers.items():
            super().__setattr__(name, handler.value)

    def _report(self, group: Group, election: Election, received: Any) -> Repair:
        mine = None
        if group.rank in election.differing:
            mine = distance(self._replicated(self._read()), self._replicated(received))
        found = group.gather_values((socket.gethostname(), mine), "sync.distances")
        distances = [x for _, x in found if x is not None]
        undecided = bool(election.tied) and not all(is_rounding for _, is_rounding in distances)
        ranks = election.tied if undecided else election.differing
        repair = Repair(
            workers=[{"rank": rank, "host": found[rank][0]} for rank in ranks],
            distance=max(x for x, _ in distances),
            undecided=undecided,
            went_back=undecided and self._load_checkpoint is not None,
        )
        if group.rank == 0:
            log.warning("%s", repair)
        self._repairs.append(repair)
        return repair

    def _replicated(self, state: dict[str, Any]) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": tensor
            for name, part in self._own.items()
            for key, tensor in part.replicated(state[name]).items()
        }

    def _fall_back(self, *, on_this_worker: bool) -> None:
        if self._load_checkpoint is None:
            raise RuntimeError(
                "no worker has whole weights: each failed between optimizer.step() and "
                "state.commit(). Make no collective call between the two, or pass "
                "copy_weights=True or load_checkpoint= to ElasticState."
            )
        if on_this_worker:
            self._load_checkpoint(self)

    def _has_uncommitted_step(self) -> bool:
        return any(part.stepped or part.stepping for part in self._optimizers)

    def _read(self, *, whole: bool = True) -> dict[str, Any]:
        return {name: part.read(whole=whole) for name, part in self._own.items()}

    def _load(self, state: dict[str, Any], *, whole: bool) -> None:
        for name, part in self._own.items():
            (part.load_whole if whole else part.load_small)(state[name])

    def _remember(self) -> None:
        self._snapshot = independent_copy(self._read(whole=self._copy_weights))
        for handler in self._handlers.values():
            handler.save()
        for part in self._optimizers:
            part.stepped = part.stepping = False


def is_intact(state: ElasticState) -> bool:
    """Whether it is that of a committed step."""
    return state._standing >= 0


class PickleFreeState(ElasticState):
    """For hvdclip's own commands, which unpickle nothing that comes over the network."""

    def _encode(self, state: dict[str, Any]) -> Any:
        return state

    def _decode(self, received: Any) -> dict[str, Any]:
        return received


def _up_to_rank_0(standings: Sequence[int]) -> list[int]:
    """Handlers sync from rank 0, so a worker that is ahead of it counts as one that is behind."""
    if standings[0] == NEW < max(standings):
        raise RuntimeError(
            "a worker that has just joined is rank 0, from which a state handler would sync. "
            "Give the object state_dict() and load_state_dict() in place of its handler."
        )
    return [NEW if x > standings[0] else x for x in standings]


def take_repairs(state: ElasticState) -> list[Repair]:
    """What the syncs since the last call have found."""
    repairs, state._repairs = state._repairs, []
    return repairs
