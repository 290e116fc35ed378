"""What is installed and built on this machine."""

from __future__ import annotations

import importlib.metadata
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from hvdclip.cluster import toolchain
from hvdclip.cluster.launcher import Launcher
from hvdclip.config.cluster import LaunchConfig
from hvdclip.elastic.membership import import_horovod
from hvdclip.errors import UserError


def findings() -> Iterator[tuple[str, str]]:
    """Raises once it comes to something that would keep a job from running."""
    yield "Python", platform.python_version()
    for package in ("hvdclip", "torch", "torchvision", "open_clip_torch", "transformers", "mpi4py"):
        yield package, importlib.metadata.version(package)
    gpus = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
    yield "GPUs", ", ".join(gpus) or "none"
    yield "mpirun", toolchain.mpi_version() or "none"
    hvd = import_horovod()
    yield "Horovod", importlib.metadata.version("horovod")
    for name in ("Gloo", "MPI", "NCCL"):
        yield f"  {name}", "built" if getattr(hvd, f"{name.lower()}_built")() else "not built"
    if not hvd.gloo_built():
        raise UserError("elastic jobs need Gloo. Run `hvdclip install-horovod`.")
    if gpus and not hvd.nccl_built():
        yield "Note", "training on these GPUs needs `hvdclip install-horovod --nccl`"


def run_collective() -> None:
    with tempfile.TemporaryDirectory() as logs:
        arguments = ["-m", "hvdclip.cluster.two_workers"]
        Launcher(LaunchConfig(num_proc=2, min_np=2), arguments, Path(logs)).run()
