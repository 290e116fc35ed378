"""Finds the compilers and libraries that every Horovod build needs on this machine."""

from __future__ import annotations

import importlib.util
import os
import runpy
import shutil
import subprocess
import sysconfig
from pathlib import Path

from hvdclip.cgroups import available_memory, usable_cores

_BYTES_PER_COMPILER = 2 << 30


def has_mpi() -> bool:
    return bool(shutil.which("mpicxx") and shutil.which("mpirun"))


def mpi_version() -> str:
    return output_of("mpirun", "--version").partition("\n")[0]


def torch_versions() -> tuple[str, str | None]:
    """Its own, such as 2.9.1+cu128, and its CUDA's. Importing torch would take seconds."""
    versions = runpy.run_path(str(package_folders("torch")[0] / "version.py"))
    return versions["__version__"], versions["cuda"]


def package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(x) for x in (spec and spec.submodule_search_locations) or ()]


def compile_jobs() -> int:
    return max(1, min(usable_cores(), available_memory() // _BYTES_PER_COMPILER))


def missing_tools(*, mpi: bool) -> list[str]:
    headers = Path(sysconfig.get_paths()["include"], "Python.h")
    needs = [
        (shutil.which(os.environ.get("CXX", "c++")), "a C++20 compiler (apt install g++)"),
        (shutil.which("make"), "make (apt install make)"),
        (shutil.which("cmake"), "cmake (apt install cmake)"),
        (headers.exists(), "Python's headers (apt install python3-dev)"),
        (not mpi or has_mpi(), "MPI (apt install libopenmpi-dev openmpi-bin, or pass --no-mpi)"),
    ]
    return [what for found, what in needs if not found]


def output_of(*command: str | Path) -> str:
    """Empty if the program is missing or fails."""
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout if result.returncode == 0 else ""
