"""Builds Horovod from its PyPI source against the installed torch, and caches the wheel."""

from __future__ import annotations

import hashlib
import importlib.metadata
import logging
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from hvdclip.cache import cache_folder
from hvdclip.cluster import toolchain
from hvdclip.cluster.source_edits import apply_edits, source_edits
from hvdclip.config.cluster import InstallConfig
from hvdclip.errors import JobStop, UserError

log = logging.getLogger(__name__)

VERSION = "0.28.1"
SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"


@dataclass(frozen=True)
class Build:
    """What one wheel is built for."""

    mpi: bool
    nccl: bool

    @property
    def label(self) -> str:
        return ".".join(["gloo"] + ["mpi"] * self.mpi + ["nccl"] * self.nccl)

    @property
    def version(self) -> str:
        """The wheel's version. Its local part tells an installed build from any other."""
        facts = [
            source_edits(cuda=self.nccl),
            sysconfig.get_config_var("SOABI"),
            platform.libc_ver(),
            importlib.metadata.version("torch"),
            toolchain.mpi_version() if self.mpi else None,
            toolchain.cuda_facts() if self.nccl else None,
        ]
        return f"{VERSION}+{self.label}.h{hashlib.sha256(repr(facts).encode()).hexdigest()[:10]}"


def install_horovod(config: InstallConfig) -> str:
    """Install the right Horovod, building it if need be, and return its version."""
    build = Build(
        mpi=toolchain.has_mpi() if config.mpi is None else config.mpi,
        nccl=toolchain.has_gpu() if config.nccl is None else config.nccl,
    )
    version = build.version
    if _installed_version() == version and not config.force:
        return version
    folder = cache_folder("horovod") / version
    folder.mkdir(exist_ok=True)
    build_log = folder / "build.log"
    with FileLock(folder / "lock"):
        if config.force or not any(folder.glob("*.whl")):
            toolchain.require_tools(mpi=build.mpi, nccl=build.nccl)
            log.info("Building Horovod %s. This takes a few minutes; log: %s", version, build_log)
            build_log.write_text("")
            _build_wheel(build, config.source, folder, build_log)
        wheel = next(folder.glob("*.whl"))
        _pip(["install", "--force-reinstall", "--no-deps", str(wheel)], build_log, "install")
    return version


def _installed_version() -> str | None:
    try:
        return importlib.metadata.version("horovod")
    except importlib.metadata.PackageNotFoundError:
        return None


def _build_wheel(build: Build, source: str | None, folder: Path, build_log: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="hvdclip-horovod-") as name:
        scratch = Path(name)
        tree = _unpack(Path(source) if source else _download(scratch, build_log), scratch)
        apply_edits(tree, source_edits(cuda=build.nccl))
        switches = {
            "HOROVOD_WITH_PYTORCH": "1",
            "HOROVOD_WITH_GLOO": "1",
            "HOROVOD_WITH_MPI" if build.mpi else "HOROVOD_WITHOUT_MPI": "1",
            "HOROVOD_WITHOUT_TENSORFLOW": "1",
            "HOROVOD_WITHOUT_MXNET": "1",
            "HOROVOD_LOCAL_VERSION": build.version.partition("+")[2],
            "MAKEFLAGS": os.environ.get("MAKEFLAGS") or f"-j{toolchain.compile_jobs()}",
            # CMake 4 refuses the bundled Gloo's minimum version without this.
            "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
            **(toolchain.nccl_switches(scratch) if build.nccl else {}),
        }
        arguments = ["wheel", "-v", "--no-build-isolation", "--no-deps", "-w", name, str(tree)]
        _pip(arguments, build_log, "build", switches)
        wheel = next(scratch.glob("*.whl"))
        # Another file system may hold the cache, and half a wheel must never look like a whole one.
        shutil.copyfile(wheel, folder / "partial")
        (folder / "partial").replace(folder / wheel.name)


def _download(scratch: Path, build_log: Path) -> Path:
    """Through pip, so that the user's mirror, proxy and certificates apply."""
    archive = cache_folder("horovod") / f"horovod-{VERSION}.tar.gz"
    if not archive.exists() or _sha256(archive) != SOURCE_SHA256:
        wanted = scratch / "requirement.txt"
        wanted.write_text(f"horovod=={VERSION} --hash=sha256:{SOURCE_SHA256}\n")
        options = ["--no-deps", "--no-build-isolation", "--no-binary", "horovod"]
        _pip(["download", *options, "-d", str(scratch), "-r", str(wanted)], build_log, "download")
        shutil.copyfile(scratch / archive.name, archive)
    return archive


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _unpack(archive: Path, scratch: Path) -> Path:
    if not archive.is_file() or _sha256(archive) != SOURCE_SHA256:
        raise UserError(
            f"{archive} is not Horovod {VERSION}'s source archive (sha256 {SOURCE_SHA256}). "
            f"Give horovod-{VERSION}.tar.gz from PyPI, or leave out --source to download it."
        )
    with tarfile.open(archive) as tar:
        # The checksum vouches for the members.
        tar.extraction_filter = lambda member, _: member
        tar.extractall(scratch)
    return scratch / f"horovod-{VERSION}"


def _pip(
    arguments: list[str], build_log: Path, action: str, switches: dict[str, str] | None = None
) -> None:
    # Stray HOROVOD_* switches would make the wheel differ from what its cache key says.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("HOROVOD_")}
    with build_log.open("a") as output:
        result = subprocess.run(
            [sys.executable, "-m", "pip", *arguments],
            env=inherited | (switches or {}),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    if result.returncode != 0:
        lines = build_log.read_text(errors="replace").splitlines()
        cause = next((x for x in lines if "error" in x.lower() and "-W" not in x), lines[-1])
        raise JobStop(f"could not {action} Horovod: {cause.strip()}\nThe whole log: {build_log}")
