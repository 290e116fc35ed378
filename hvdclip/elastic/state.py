"""The state of an elastic job: one definition for rollback, sync and the checkpoint."""

from __future__ import annotations

import logging
import socket
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from hvdclip.distributed.discovery import current_group
from hvdclip.distributed.group import Group
from hvdclip.distributed.transfer import broadcast_tree
from hvdclip.elastic.cursor import Cursor
from hvdclip.elastic.horovod_names import State
from hvdclip.elastic.notices import notices
from hvdclip.elastic.parts import OptimizerPart, independent_copy, part_for
from hvdclip.elastic.pausing import pause
from hvdclip.elastic.replicas import DAMAGED, NEW, Election, Repair, checksum, distance, elect
from hvdclip.errors import UserError

log = logging.getLogger(__name__)


class ElasticState(State):
    """A `horovod.elastic` state whose commit copies no weights.

    Weights change only in the optimiser's step, which follows the step's last collective, so a
    failure finds them whole. That needs `commit()` after every step, with no collective between
    the two. For any other loop pass `copy_weights=True`, which takes real snapshots.

    Further keywords become attributes and part of the state: objects with `state_dict`, or plain
    values. `load_checkpoint(state)` is called on one worker if none is left with whole weights,
    or if their weights differ and no majority shows whose are right.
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
        usual = [
            x for x in ("model", "optimizer", "scaler", "cursor") if getattr(self, x) is not None
        ]
        self._parts = {x: part_for(self, x, copy_weights=copy_weights) for x in [*usual, *others]}
        self._optimizers = [x for x in self._parts.values() if isinstance(x, OptimizerPart)]
        self._copy_weights = copy_weights
        self._load_checkpoint = load_checkpoint
        self._standing = NEW
        self._repairs: list[Repair] = []
        self._remember()

    def state_dict(self) -> dict[str, Any]:
        """Everything, by name. The tensors are the live ones."""
        return {name: part.whole() for name, part in self._parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts.items():
            part.load_whole(state[name])
        self._remember()

    def commit(self) -> None:
        """Call it on every worker after each step, having moved the cursor: it may raise."""
        self.save()
        self.check_host_updates()

    def save(self) -> None:
        """The local half of a commit."""
        self._standing = max(self._standing, 0) + 1
        notices.step = self.cursor.step
        self._remember()

    def check_host_updates(self) -> None:
        """The collective half: it raises on all workers if any is to join or leave."""
        pause()

    def on_hosts_updated(self, timestamp: int, update_res: int) -> None:
        notices.on_hosts_updated(timestamp, update_res)

    def restore(self) -> None:
        """Go back to the last commit."""
        for part in self._parts.values():
            part.drop_unfinished_step()
        if not self._copy_weights and self._has_uncommitted_step():
            self._standing = DAMAGED
        # A loaded tensor may become the live one, and the snapshot may be needed again.
        self._load(independent_copy(self._snapshot), whole=self._copy_weights)
        self._remember()

    def sync(self) -> None:
        """Give all workers the state of the intact one with the highest step. All must call it.

        Workers at that step compare checksums, and those in the minority take that state too.
        """
        group = current_group()
        if self._has_uncommitted_step() and not self._copy_weights and self._standing != NEW:
            self._standing = DAMAGED
        compares = group.size > 1 and self._standing >= 0
        mine = [self._standing, checksum(self._replicated(self.state_dict())) if compares else 0]
        election = elect(*zip(*group.gather_integers(mine, "sync.standings"), strict=True))
        if election.standing == DAMAGED:
            self._fall_back(on_this_worker=group.rank == election.source)
        if group.rank in election.differing and not election.tied:
            self._standing = DAMAGED  # It must not become the source if this sync is cut short.
        if group.size > 1:
            receivers = election.behind + election.differing
            whole = bool(receivers)
            state = self._read(whole=whole) if group.rank == election.source else None
            keep = group.rank in receivers if whole else group.rank != election.source
            # Nothing is loaded until all has arrived, so a source's death leaves receivers whole.
            received = broadcast_tree(group, state, election.source, keep=keep)
            if election.differing and self._report(group, election, received).went_back:
                self._standing = DAMAGED if group.rank in election.tied else self._standing
                return self.sync()
            if keep:
                self._load(received, whole=whole)
        self._standing = max(election.standing, 0)
        self._remember()

    def _report(self, group: Group, election: Election, received: Any) -> Repair:
        mine = None
        if group.rank in election.differing:
            mine = distance(self._replicated(self.state_dict()), self._replicated(received))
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
            for name, part in self._parts.items()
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

    def _read(self, *, whole: bool) -> dict[str, Any]:
        return self.state_dict() if whole else {k: x.small() for k, x in self._parts.items()}

    def _load(self, state: dict[str, Any], *, whole: bool) -> None:
        for name, part in self._parts.items():
            (part.load_whole if whole else part.load_small)(state[name])

    def _remember(self) -> None:
        self._snapshot = independent_copy(self._read(whole=self._copy_weights))
        for part in self._optimizers:
            part.stepped = part.stepping = False


def is_intact(state: ElasticState) -> bool:
    """Whether it is that of a committed step."""
    return state._standing >= 0


def take_repairs(state: ElasticState) -> list[Repair]:
    """What the syncs since the last call have found."""
    repairs, state._repairs = state._repairs, []
    return repairs
