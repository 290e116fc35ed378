"""What each of `hvdclip doctor`'s workers runs. Its one argument is the device: cpu or cuda."""

from __future__ import annotations

import sys

import torch

from hvdclip.config.model import ComputeConfig
from hvdclip.distributed.horovod.names import HorovodInternalError
from hvdclip.elastic import membership, stopping
from hvdclip.errors import JobStop
from hvdclip.models.compute import Compute

_ROWS = 1 << 16


def check(device: torch.device) -> str:
    """Every collective that training uses. A lone worker's go through NCCL too."""
    from hvdclip.distributed.horovod.group import HorovodGroup, sends_from_gpus

    group = HorovodGroup()
    numbers = torch.arange(1.0, group.size + 1)
    own, total = torch.full([group.size * _ROWS], group.rank + 1.0, device=device), numbers.sum()
    results = {
        "gather": (group.gather(own[:1], "doctor.gather"), numbers),
        "sum": (group.reduce(own, "doctor.reduce"), total),
        "scattered sum": (group.reduce_scatter(own, [_ROWS] * group.size, "doctor.part"), total),
        "broadcast": (group.broadcast(own, 0, "doctor.broadcast"), numbers[0]),
        # Like gradients, these are packed into one message, on a GPU by Horovod's own kernels.
        "fused sum": (torch.cat(group.reduce_together([own, own[:7]], "doctor.fused")), total),
    }
    wrong = [name for name, (found, right) in results.items() if (found.cpu() != right).any()]
    over = "NCCL" if device.type == "cuda" and sends_from_gpus() else "Gloo"
    if wrong := sorted({x for part in group.gather_values(wrong, "doctor.wrong") for x in part}):
        raise JobStop(
            f"over {over}, the workers got a wrong {' and '.join(wrong)}. Do not train here. "
            "Run `hvdclip install-horovod --force`, and then check the driver and the hardware."
        )
    workers = {1: "One worker", 2: "Two workers"}.get(group.size, f"{group.size} workers")
    place = "the GPU" + "s" * (torch.cuda.device_count() > 1) if own.is_cuda else "the CPU"
    return f"{workers} gathered and summed correctly on {place}, over {over}."


def main(device: str) -> int:
    try:
        compute = Compute.claim(ComputeConfig(device=device))
        membership.init()
        print(check(compute.device))  # The launcher shows equal lines once.
    except HorovodInternalError as error:
        advice = "NCCL_DEBUG=INFO shows NCCL's reason." if device == "cuda" else ""
        return stopping.announce(JobStop(f"a collective failed: {error}. {advice}".strip()))
    except JobStop as stop:
        return stopping.announce(stop)
    return stopping.announce_finish()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
