"""Run by each worker: a state goes to some of them, in several chunks."""

import horovod.torch as hvd
import torch

import hvdclip
from hvdclip.distributed import transfer
from hvdclip.distributed.group import Group
from hvdclip.distributed.horovod.group import HorovodGroup


class Counting(HorovodGroup):
    received = 0

    def send_receive(self, *arguments):
        data = super().send_receive(*arguments)
        self.received += len(data)
        return data


class Gathering(HorovodGroup):
    """As a group of torch.distributed does it."""

    send_receive = Group.send_receive


hvdclip.init()
transfer._CHUNK_BYTES = 1000
tree = {"a": torch.arange(700.0), "b": [torch.ones(3, 5, dtype=torch.bfloat16), "text"]}
for root, receivers in [(0, [4]), (3, [4, 1]), (1, [0, 2, 3])]:
    group = Counting()
    got = transfer.send_tree(group, tree if group.rank == root else None, root, receivers)
    if group.rank in receivers:
        assert torch.equal(got["a"], tree["a"]) and torch.equal(got["b"][0], tree["b"][0])
        assert got["b"][1] == "text"
    else:
        assert got is None
    if len(receivers) < 3:  # A majority gets it by a broadcast.
        assert group.received == 2830 * (group.rank in receivers), group.received
got = transfer.send_tree(Gathering(), tree if hvd.rank() == 3 else None, 3, [4, 1])
assert torch.equal(got["a"], tree["a"]) if hvd.rank() in (1, 4) else got is None
print(f"rank {hvd.rank()} holds")
