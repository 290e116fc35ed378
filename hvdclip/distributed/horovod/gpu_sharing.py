"""Lets several workers use one GPU, so that faults can be tried on a machine with a single card."""

from __future__ import annotations

import os
import socket

from hvdclip.errors import UserError

VARIABLE = "HVDCLIP_SHARE_GPU"


def sharing_transport() -> str | None:
    """What carries the tensors of workers that share GPUs, or None if each needs its own."""
    transport = os.environ.get(VARIABLE) or None
    if transport not in (None, "nccl", "gloo"):
        raise UserError(f"{VARIABLE} is {transport!r}, but needs nccl or gloo.")
    return transport


def pose_as_own_host() -> None:
    """NCCL refuses two ranks on one GPU of one host. Between hosts it uses sockets."""
    if sharing_transport() == "nccl":
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.getpid()}"
