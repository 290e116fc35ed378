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

from hvdclip.atomic import atomic_path
from hvdclip.cache import cache_folder
from hvdclip.config.launcher import InstallConfig
from hvdclip.errors import JobStop, UserError
from hvdclip.install import cuda, toolchain
from hvdclip.install.build_log import find_cause
from hvdclip.install.patching import PATCHES, apply_patch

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
        """The wheel's version. Its local part tells an installed build from any other.

        A login node and the GPU nodes that share its environment must arrive at the same one.
        """
        inputs = [
            sysconfig.get_config_var("SOABI"),
            platform.libc_ver(),
            toolchain.torch_versions(),
            toolchain.mpi_version() if self.mpi else None,
            (cuda.find_nccl(), os.environ.get(cuda.ARCHITECTURES)) if self.nccl else None,
        ]
        digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:10]
        return f"{VERSION}+{self.label}.{_patch_level()}.h{digest}"


def install_horovod(config: InstallConfig) -> str:
    """Install the right Horovod, building it if need be, and return its version."""
    build = choose_build(config)
    version = build.version
    if _installed_version() == version and not config.force:
        return version
    folder = cache_folder("horovod") / version
    folder.mkdir(exist_ok=True)
    build_log = folder / "build.log"
    with FileLock(folder / "lock"):
        if config.force or not any(folder.glob("*.whl")):
            _require_tools(build)
            log.info("Building Horovod %s. This takes a few minutes; log: %s", version, build_log)
            build_log.write_text("")
            _build_wheel(build, config.source, folder, build_log)
        wheel = next(folder.glob("*.whl"))
        _pip(["install", "--force-reinstall", "--no-deps", str(wheel)], build_log, "install")
    importlib.invalidate_caches()
    if _installed_version() not in (version, None):
        raise UserError(
            f"Horovod {version} is installed, but {_installed_version()} comes before it on "
            "Python's path. Take that one out of PYTHONPATH, or unload its module."
        )
    if config.nccl is None and not build.nccl and toolchain.torch_versions()[1]:
        log.info("There is no GPU here, so this build is for CPUs. For GPU nodes, pass --nccl.")
    return version


def choose_build(config: InstallConfig) -> Build:
    """A login node has no GPU, but must not take NCCL away from the nodes that have."""
    return Build(
        mpi=toolchain.has_mpi() if config.mpi is None else config.mpi,
        nccl=(cuda.has_gpu() or _installed_with_nccl()) if config.nccl is None else config.nccl,
    )


def has_current_patches() -> bool:
    return f".{_patch_level()}." in (_installed_version() or "")


def _patch_level() -> str:
    return "p" + hashlib.sha256(b"".join(x.read_bytes() for x in PATCHES)).hexdigest()[:6]


def _installed_version() -> str | None:
    try:
        return importlib.metadata.version("horovod")
    except importlib.metadata.PackageNotFoundError:
        return None


def _installed_with_nccl() -> bool:
    """Whoever built it, and even if it no longer loads because torch has changed."""
    folders = toolchain.package_folders("horovod")
    libraries = (x for folder in folders for x in folder.glob("torch/mpi_lib*.so"))
    return any(b"ncclCommInitRank" in x.read_bytes() for x in libraries)


def _require_tools(build: Build) -> None:
    """Refuse at once, naming everything that is missing, rather than minutes into a build."""
    missing = toolchain.missing_tools(mpi=build.mpi) + (cuda.missing_tools() if build.nccl else [])
    if missing:
        raise UserError(f"building Horovod needs {'; '.join(missing)}.")


def _build_wheel(build: Build, source: str | None, folder: Path, build_log: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="hvdclip-horovod-") as name:
        scratch = Path(name)
        tree = _unpack(Path(source) if source else _download(scratch, build_log), scratch)
        for patch in PATCHES:
            apply_patch(patch, tree)
        switches = {
            "HOROVOD_WITH_PYTORCH": "1",
            "HOROVOD_WITH_GLOO": "1",
            "HOROVOD_WITH_MPI" if build.mpi else "HOROVOD_WITHOUT_MPI": "1",
            "HOROVOD_WITHOUT_TENSORFLOW": "1",
            "HOROVOD_WITHOUT_MXNET": "1",
            "HOROVOD_LOCAL_VERSION": build.version.partition("+")[2],
            "MAKEFLAGS": os.environ.get("MAKEFLAGS") or f"-j{toolchain.compile_jobs()}",
            **(cuda.build_switches() if build.nccl else {"HOROVOD_WITHOUT_NVTX": "1"}),
        }
        arguments = ["wheel", "-v", "--no-build-isolation", "--no-deps", "-w", name, str(tree)]
        _pip(arguments, build_log, "build", switches)
        wheel = next(scratch.glob("*.whl"))
        with atomic_path(folder / wheel.name) as temporary:
            shutil.copyfile(wheel, temporary)


def _download(scratch: Path, build_log: Path) -> Path:
    """Through pip, so that the user's mirror, proxy, certificates or folder of wheels apply."""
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
    with build_log.open("ab") as output:
        start = output.tell()
        result = subprocess.run(
            [sys.executable, "-m", "pip", *arguments],
            env=inherited | (switches or {}),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    if result.returncode != 0:
        cause = find_cause(build_log.read_bytes()[start:].decode(errors="replace"))
        raise JobStop(f"could not {action} Horovod: {cause}\nThe whole log: {build_log}")
