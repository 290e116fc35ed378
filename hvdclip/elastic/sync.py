"""The protocol by which workers bring their copies of the state in sync after a reset."""

from __future__ import annotations

import logging
import socket
from collections.abc import Callable, Collection, Sequence
from typing import Any

from hvdclip.distributed.group import Group
from hvdclip.distributed.transfer import send_tree
from hvdclip.elastic.local_state import LocalState
from hvdclip.elastic.replicas import DAMAGED, NEW, Election, Repair, checksum, distance, elect
from hvdclip.elastic.values import pickle_objects, unpickle_objects
from hvdclip.errors import UserError

log = logging.getLogger(__name__)


class Synchronizer:
    def __init__(
        self, local: LocalState, load_checkpoint: Callable[[], None] | None, *, pickles: bool
    ) -> None:
        self._local, self._load_checkpoint, self._pickles = local, load_checkpoint, pickles
        self.repairs: list[Repair] = []

    def sync(self, group: Group) -> None:
        """Every worker must call it.

        Nothing is loaded until all has arrived, so the source's death leaves the others intact.
        """
        local, election = self._local, self._elect(group)
        if election.version == DAMAGED:
            self._fall_back(on_this_worker=group.rank == election.source)
        if group.rank in election.differing and not election.tied:
            local.version = DAMAGED  # It must not become the source if this sync is cut short.
        receivers, full = election.behind + election.differing, None
        if group.size > 1 and receivers:
            full = self._send(group, election.source, receivers, full=True)
            if election.differing and self._report(group, election, full).went_back:
                local.version = DAMAGED if group.rank in election.tied else local.version
                return self.sync(group)
        others = set(range(group.size)) - {election.source, *receivers}
        small: Any = self._send(group, election.source, others, full=False) if others else None
        if group.rank == election.source:
            local.reload()
        else:
            local.load(small if full is None else full, full=full is not None)
        for handler in local.handlers.values():
            handler.sync()
        local.version = max(election.version, 0)
        local.adopt_loaded()

    def _elect(self, group: Group) -> Election:
        local = self._local
        if local.cannot_roll_back and local.version != NEW:
            local.version = DAMAGED
        compares = group.size > 1 and local.version >= 0
        mine = [local.version, checksum(local.replicated(local.read())) if compares else 0]
        versions, checksums = zip(*group.gather_integers(mine, "sync.versions"), strict=True)
        return elect(_up_to_rank0(versions) if local.handlers else versions, checksums)

    def _send(self, group: Group, source: int, receivers: Collection[int], *, full: bool) -> Any:
        """The source's state on the receivers, and None on the others."""
        kinds = {name: type(part).__name__ for name, part in self._local.parts.items()}
        sent = None
        if group.rank == source:
            state = self._local.read(full=full)
            sent = [kinds, pickle_objects(state) if self._pickles else state]
        received = send_tree(group, sent, source, receivers)
        if received is None:
            return None
        if unlike := sorted({name for name, _ in kinds.items() ^ received[0].items()}):
            raise UserError(
                f"the state's {unlike[0]} is another kind of object on rank {source} than on rank "
                f"{group.rank}. Give every worker one before training, so that a joiner has it too."
            )
        return unpickle_objects(received[1]) if self._pickles else received[1]

    def _report(self, group: Group, election: Election, received: Any) -> Repair:
        local, mine = self._local, None
        if group.rank in election.differing:
            mine = distance(local.replicated(local.read()), local.replicated(received))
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
        self.repairs.append(repair)
        return repair

    def _fall_back(self, *, on_this_worker: bool) -> None:
        if self._load_checkpoint is None:
            raise RuntimeError(
                "no worker has intact weights: each failed between optimizer.step() and "
                "state.commit(). Make no collective call between the two, or pass "
                "copy_weights=True or load_checkpoint= to ElasticState."
            )
        if on_this_worker:
            self._load_checkpoint()


def _up_to_rank0(versions: Sequence[int]) -> list[int]:
    """Handlers sync from rank 0, so a worker that is ahead of it counts as one that is behind."""
    if versions[0] == NEW < max(versions):
        raise RuntimeError(
            "a worker that has just joined is rank 0, from which a state handler would sync. "
            "Give the object state_dict() and load_state_dict() in place of its handler."
        )
    return [NEW if x > versions[0] else x for x in versions]
