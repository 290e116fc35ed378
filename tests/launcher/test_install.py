"""What the installer chooses and says. `.ci/systems` runs the builds themselves."""

import os
import subprocess
import sys

import pytest

from hvdclip.config.launcher import InstallConfig
from hvdclip.errors import UserError
from hvdclip.install import build, cuda, toolchain
from hvdclip.install.build_log import find_cause
from hvdclip.install.patching import PATCHES, apply_patch
from tests.data.files import write_files
from tests.jobs import HVDCLIP, require, run

NVCC = """#!/bin/sh
[ "$1" = --version ] && echo "Cuda compilation tools, release %s, V1"
[ "$1" = --version ] || printf 'sm_%%s\\n' 75 80 86 89 90 100 103 120
"""


def test_the_installer_names_what_is_wrong(tmp_path):
    install = [*HVDCLIP, "install-horovod", "--force", "--no-nccl"]
    output = run(*install, "--mpi", env={"PATH": tmp_path}, code=2)
    assert all(tool in output for tool in ("g++", "cmake", "libopenmpi-dev"))
    require("cmake", "c++")
    assert "sha256" in run(*install, "--source", __file__, code=2)
    nowhere = {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path}
    output = run(*install, env=nowhere, code=3)
    assert "could not download Horovod" in output and "build.log" in output


def test_a_failed_build_quotes_the_compilers_error(tmp_path):
    require("c++")
    (tmp_path / "a.cc").write_text("#warning strerror is an error-prone call\nint x = missing;\n")
    log = "  -- Looking for strerror_r - found\n  copying horovod/common/errors.py -> build\n"
    log += run("c++", "-c", "a.cc", cwd=tmp_path, code=1)
    log += "make: *** [all] Error 2\n  error: subprocess-exited-with-error\nERROR: Failed to build"
    cause = find_cause(log)
    assert cause.startswith("a.cc:2") and "missing" in cause


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("CMake Error at a.cmake:3 (message):\n  Could NOT find MPI\n\n", "Could NOT find MPI"),
        ("ld: cannot find -lnccl\ncollect2: error: ld returned 1 exit status", "-lnccl"),
        ("c++: fatal error: Killed signal terminated program cc1plus", "Killed signal"),
        ("nvcc fatal   : Unsupported gpu architecture 'compute_35'", "compute_35"),
        ("ModuleNotFoundError: No module named 'packaging'", "packaging"),
    ],
)
def test_other_causes_are_found(lines, cause):
    assert cause in find_cause(f"-Werror=format\n{lines}\n  error: subprocess-exited-with-error")


def test_each_patch_gives_its_reason_and_the_installed_horovod_has_them():
    for patch in PATCHES:
        title, reason = patch.read_text().partition("\n--- a/")[0].split("\n\n")[:2]
        assert title and len(reason.split()) > 10, patch.name
    require("horovod")
    assert len(PATCHES) > 10 and build.has_current_patches(), "run `hvdclip install-horovod`"


def test_horovodrun_keeps_the_exit_code_of_a_worker_that_it_ends():
    require("horovod")
    from horovod.runner.common.util.safe_shell_exec import terminate_executor_shell_and_children

    with subprocess.Popen("exit 7", shell=True) as shell:
        os.waitid(os.P_PID, shell.pid, os.WEXITED | os.WNOWAIT)
        terminate_executor_shell_and_children(shell.pid)
    assert shell.returncode == 7


def test_a_patch_applies_exactly_or_not_at_all(tmp_path):
    (tmp_path / "a.txt").write_text("1\n2\n3\n4\n5\n")
    hunks = "@@ -1,2 +1,3 @@\n 1\n+one\n 2\n@@ -4,2 +5,1 @@\n-4\n 5\n"
    (patch := tmp_path / "x.patch").write_text(f"Why\n\n--- a/a.txt\n+++ b/a.txt\n{hunks}")
    apply_patch(patch, tmp_path)
    assert (tmp_path / "a.txt").read_text() == "1\none\n2\n3\n5\n"
    with pytest.raises(ValueError, match=r"x\.patch does not fit a\.txt"):
        apply_patch(patch, tmp_path)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A login node with nothing on it, whose folders a test fills."""
    for name in ("CONDA_PREFIX", "HOROVOD_NCCL_HOME", "HOROVOD_CUDA_HOME", cuda.ARCHITECTURES):
        monkeypatch.delenv(name, raising=False)
    for module in (cuda, toolchain):
        monkeypatch.setattr(module, "package_folders", lambda name: [tmp_path / "site" / name])
    monkeypatch.setattr(cuda, "_MODULE_VARIABLES", ())
    monkeypatch.setattr(cuda, "_SYSTEM_PREFIXES", [tmp_path / "usr"])
    for prefix in ("prefix", "base_prefix"):
        monkeypatch.setattr(sys, prefix, str(tmp_path / "conda"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setenv("PATH", str(tmp_path))
    write_files(tmp_path, {"site/torch/version.py": b"__version__, cuda = '2.9.1', '12.8'"})
    return tmp_path


def add_nccl(home, libraries="lib"):
    write_files(home, {"include/nccl.h": b"", f"{libraries}/libnccl.so.2": b""})
    return home / libraries / "libnccl.so.2"


def add_toolkit(home, version):
    write_files(home, {"bin/nvcc": (NVCC % version).encode(), "include/cuda_runtime.h": b""})
    (home / "bin/nvcc").chmod(0o755)


def test_nccl_comes_from_the_user_pip_conda_or_the_system(machine, monkeypatch):
    assert cuda.find_nccl() is None
    for home, libraries in [("usr", "lib/x86_64-linux-gnu"), ("conda", "lib")]:
        assert add_nccl(machine / home, libraries) == cuda.find_nccl().library
    assert add_nccl(machine / "site/nvidia/nccl") == cuda.find_nccl().library
    monkeypatch.setenv("HOROVOD_NCCL_HOME", str(machine / "own"))
    with pytest.raises(UserError, match=r"HOROVOD_NCCL_HOME is .*own, which lacks"):
        cuda.find_nccl()
    assert add_nccl(machine / "own", "lib64") == cuda.find_nccl().library


def test_a_login_node_builds_for_every_gpu(machine):
    assert len(cuda.missing_tools()) == 2
    add_nccl(machine / "conda")
    add_toolkit(machine / "cuda", "13.0")
    (missing,) = cuda.missing_tools()
    assert "CUDA 12, which torch was built for, not the 13" in missing
    add_toolkit(machine / "cuda", "12.4")
    assert not cuda.missing_tools()
    assert cuda.build_switches()[cuda.ARCHITECTURES] == "75,80,90,100,120"


def test_an_nccl_build_is_replaced_by_a_cpu_build_only_on_request(machine):
    library = "site/horovod/torch/mpi_lib_v2.so"
    write_files(machine, {library: b"\0gloo\0"})
    assert not build.choose_build(InstallConfig()).nccl
    write_files(machine, {library: b"\0ncclCommInitRank\0"})
    assert build.choose_build(InstallConfig(force=True)).nccl
    assert not build.choose_build(InstallConfig(nccl=False)).nccl
    with pytest.raises(UserError, match="set CUDA_HOME, or pass --no-nccl"):
        build.install_horovod(InstallConfig())
