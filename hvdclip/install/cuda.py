"""Finds the CUDA toolkit and the NCCL that a Horovod build for GPUs needs. It needs no GPU."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from hvdclip.errors import UserError
from hvdclip.install.toolchain import output_of, package_folders, torch_versions

ARCHITECTURES = "HOROVOD_BUILD_CUDA_CC_LIST"

_NCCL_HOME = "HOROVOD_NCCL_HOME"
# What environment modules set for their NCCL.
_MODULE_VARIABLES = ("NCCL_HOME", "NCCL_ROOT", "NCCL_DIR", "EBROOTNCCL")
_SYSTEM_PREFIXES = ("/usr/local", "/usr")
_INCLUDE_FOLDERS = ("include", "targets/*/include")
_LIBRARY_FOLDERS = ("lib", "lib64", "lib/*-linux-gnu", "targets/*/lib")


@dataclass(frozen=True)
class Nccl:
    header: Path
    library: Path


def has_gpu() -> bool:
    return output_of("nvidia-smi", "-L").startswith("GPU")


def find_nccl() -> Nccl | None:
    """The user's choice, or else the one that torch is likeliest to load: a process has one."""
    if home := os.environ.get(_NCCL_HOME):
        if (chosen := _nccl_under(Path(home))) is None:
            raise UserError(
                f"{_NCCL_HOME} is {home}, which lacks include/nccl.h or lib/libnccl.so.2. "
                "Point it at an NCCL installation, or unset it."
            )
        return chosen
    wheels = [x / "nccl" for x in package_folders("nvidia")]
    variables = [os.environ.get(x) for x in ("CONDA_PREFIX", *_MODULE_VARIABLES)]
    homes = [*wheels, sys.prefix, sys.base_prefix, *variables, find_toolkit(), *_SYSTEM_PREFIXES]
    return next((found for x in homes if x and (found := _nccl_under(Path(x)))), None)


def find_toolkit() -> Path | None:
    """The first that fits torch, else the first. The nvcc on PATH may be a mere wrapper."""
    nvcc = shutil.which("nvcc")
    beside_nvcc = [Path(nvcc).parents[1], Path(nvcc).resolve().parents[1]] if nvcc else []
    chosen = os.environ.get("HOROVOD_CUDA_HOME") or os.environ.get("CUDA_HOME")
    homes = [Path(chosen)] if chosen else [*beside_nvcc, *sorted(Path("/usr/local").glob("cuda*"))]
    complete = [
        x.resolve()
        for x in homes
        if (x / "bin/nvcc").exists() and _find(x, _INCLUDE_FOLDERS, "cuda_runtime.h")
    ]
    return min(complete, key=lambda x: _major_version(x) != _major_version_of_torch(), default=None)


def missing_tools() -> list[str]:
    if (wanted := _major_version_of_torch()) is None:
        return ["a CUDA build of torch (install one, or pass --no-nccl)"]
    missing, toolkit = [], find_toolkit()
    if toolkit is None or _major_version(toolkit) != wanted:
        other = f", not the {_major_version(toolkit)} in {toolkit}" if toolkit else ""
        missing.append(
            f"the toolkit of CUDA {wanted}, which torch was built for{other} "
            "(set CUDA_HOME, or pass --no-nccl)"
        )
    if find_nccl() is None:
        missing.append(f"NCCL with its header (set {_NCCL_HOME}, or pass --no-nccl)")
    return missing


def build_switches() -> dict[str, str]:
    nccl, toolkit = find_nccl(), find_toolkit()
    assert nccl is not None and toolkit is not None
    return {
        "CUDA_HOME": str(toolkit),
        "HOROVOD_CUDA_HOME": str(toolkit),
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_NCCL_LINK": "SHARED",
        "HOROVOD_NCCL_INCLUDE": str(nccl.header.parent),
        "HOROVOD_NCCL_LIB": str(nccl.library.parent),
        ARCHITECTURES: os.environ.get(ARCHITECTURES) or _every_architecture(toolkit),
    }


def _every_architecture(toolkit: Path) -> str:
    """The oldest of each major version, whose code runs on the rest of it.

    The GPUs of this machine say nothing of the other hosts', and Horovod does not check that its
    kernels start: on a GPU that they were not compiled for, its sums would be wrong in silence.
    """
    listed = output_of(toolkit / "bin/nvcc", "--list-gpu-code")
    known = sorted(map(int, re.findall(r"sm_(\d+)", listed)), reverse=True)
    return ",".join(map(str, sorted({x // 10: x for x in known}.values())))


def _major_version(toolkit: Path) -> str | None:
    found = re.search(r"release (\d+)", output_of(toolkit / "bin/nvcc", "--version"))
    return found[1] if found else None


def _major_version_of_torch() -> str | None:
    return (torch_versions()[1] or "").partition(".")[0] or None


def _nccl_under(home: Path) -> Nccl | None:
    header = _find(home, _INCLUDE_FOLDERS, "nccl.h")
    library = _find(home, _LIBRARY_FOLDERS, "libnccl.so.2")
    return Nccl(header, library) if header and library else None


def _find(home: Path, folders: Iterable[str], name: str) -> Path | None:
    return next((x for folder in folders for x in home.glob(f"{folder}/{name}")), None)
