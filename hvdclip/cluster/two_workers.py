"""What each of `hvdclip doctor`'s two workers runs."""

from __future__ import annotations

import torch

from hvdclip.distributed.discovery import current_group
from hvdclip.elastic import membership


def main() -> None:
    membership.init()
    import horovod.torch as hvd

    group = current_group()
    on_gpus = hvd.nccl_built() and torch.cuda.device_count() >= 2
    device = torch.device("cuda", group.rank) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    own = torch.tensor([group.rank + 1.0], device=device)
    assert group.gather(own, "doctor.gather").tolist() == [1, 2]
    assert group.reduce(own, "doctor.reduce").tolist() == [3]
    if group.rank == 0:
        print(f"Two workers gathered and summed correctly over {'NCCL' if on_gpus else 'Gloo'}.")


if __name__ == "__main__":
    main()
