"""Finds the compilers and libraries that a Horovod build needs on this machine."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import psutil

from hvdclip.errors import UserError

_BYTES_PER_COMPILER = 2 << 30


def has_mpi() -> bool:
    return bool(shutil.which("mpicxx") and shutil.which("mpirun"))


def has_gpu() -> bool:
    return _output_of("nvidia-smi", "-L").startswith("GPU")


def mpi_version() -> str:
    return _output_of("mpirun", "--version").partition("\n")[0]


def cuda_facts() -> tuple[str, str]:
    """The toolkit's version and the architectures to compile for."""
    home = _cuda_home()
    return _output_of(f"{home}/bin/nvcc", "--version") if home else "", _architectures()


def compile_jobs() -> int:
    cores = len(os.sched_getaffinity(0))
    return max(1, min(cores, psutil.virtual_memory().available // _BYTES_PER_COMPILER))


def require_tools(*, mpi: bool, nccl: bool) -> None:
    """Refuse at once, naming everything that is missing, rather than minutes into a build."""
    headers = Path(sysconfig.get_paths()["include"], "Python.h")
    needs = [
        (shutil.which(os.environ.get("CXX", "c++")), "a C++20 compiler (apt install g++)"),
        (shutil.which("make"), "make (apt install make)"),
        (shutil.which("cmake"), "cmake (apt install cmake)"),
        (headers.exists(), "Python's headers (apt install python3-dev)"),
        (not mpi or has_mpi(), "MPI (apt install libopenmpi-dev openmpi-bin, or pass --no-mpi)"),
        (not nccl or _cuda_home(), "the CUDA toolkit (set CUDA_HOME, or pass --no-nccl)"),
        (not nccl or _nccl_wheel(), "torch's NCCL (install a CUDA build of torch, or --no-nccl)"),
    ]
    if missing := [what for found, what in needs if not found]:
        raise UserError(f"building Horovod needs {'; '.join(missing)}.")


def nccl_switches(scratch: Path) -> dict[str, str]:
    """Build against the very NCCL that torch loads, so that one process never holds two."""
    wheel, cuda_home = _nccl_wheel(), str(_cuda_home())
    assert wheel is not None
    # The wheel has no unversioned library name for the linker to find.
    home = scratch / "nccl"
    (home / "lib").mkdir(parents=True)
    (home / "include").symlink_to(wheel / "include")
    (home / "lib/libnccl.so").symlink_to(wheel / "lib/libnccl.so.2")
    return {
        "CUDA_HOME": cuda_home,
        "HOROVOD_CUDA_HOME": cuda_home,
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_NCCL_LINK": "SHARED",
        "HOROVOD_NCCL_HOME": str(home),
        "HOROVOD_BUILD_CUDA_CC_LIST": _architectures(),
    }


def _architectures() -> str:
    found = _output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    present = ",".join(sorted(set(found.replace(".", "").split())))
    return os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST") or present or "80,90"


def _cuda_home() -> Path | None:
    """The toolkit itself: the nvcc on PATH may be a wrapper far from any header."""
    nvcc = shutil.which("nvcc")
    beside_nvcc = Path(nvcc).resolve().parents[1] if nvcc else None
    for home in (os.environ.get("CUDA_HOME"), beside_nvcc, "/usr/local/cuda"):
        if home and all(Path(home, x).exists() for x in ("bin/nvcc", "include/cuda_runtime.h")):
            return Path(home).resolve()
    return None


def _nccl_wheel() -> Path | None:
    spec = importlib.util.find_spec("nvidia")
    folders = (Path(x, "nccl") for x in (spec and spec.submodule_search_locations) or ())
    return next((x for x in folders if (x / "include/nccl.h").exists()), None)


def _output_of(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout if result.returncode == 0 else ""
