"""What is installed and built on this machine."""

from __future__ import annotations

import importlib.metadata
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from hvdclip.config.launcher import LaunchConfig
from hvdclip.distributed.horovod.gpu_sharing import sharing_transport
from hvdclip.distributed.horovod.loading import import_horovod
from hvdclip.errors import UserError
from hvdclip.install import build, toolchain
from hvdclip.launcher.supervisor import Launcher


def findings() -> Iterator[tuple[str, str]]:
    """Raises once it comes to something that would keep a job from running."""
    yield "Python", platform.python_version()
    for package in ("hvdclip", "torch", "torchvision", "open_clip_torch", "transformers", "mpi4py"):
        yield package, _version(package)
    gpus = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
    yield "GPUs", ", ".join(gpus) or "none"
    yield "mpirun", toolchain.mpi_version() or "none"
    hvd = import_horovod()
    yield "Horovod", importlib.metadata.version("horovod")
    for name in ("Gloo", "MPI", "NCCL"):
        yield f"  {name}", "built" if getattr(hvd, f"{name.lower()}_built")() else "not built"
    if not hvd.gloo_built():
        raise UserError("elastic jobs need Gloo. Run `hvdclip install-horovod`.")
    if not build.has_current_patches():
        yield (
            "Note",
            "this build lacks some of hvdclip's patches. Run `hvdclip install-horovod`.",
        )
    if gpus and not hvd.nccl_built():
        yield "Note", "training on these GPUs needs `hvdclip install-horovod --nccl`"


def _version(package: str) -> str:
    return next((x.version for x in importlib.metadata.distributions(name=package)), "none")


def run_collective() -> None:
    """On every GPU if Horovod can use them, and otherwise on two CPU workers."""
    gpus, shared = torch.cuda.device_count(), sharing_transport()
    on_gpus = gpus > 0 and (import_horovod().nccl_built() or shared == "gloo")
    workers = gpus if on_gpus and not shared else max(2, gpus * on_gpus)
    arguments = ["-m", "hvdclip.launcher.collective_check", "cuda" if on_gpus else "cpu"]
    with tempfile.TemporaryDirectory() as logs:
        config = LaunchConfig(num_proc=workers, min_np=workers, backend="local")
        Launcher(config, arguments, Path(logs)).run()
