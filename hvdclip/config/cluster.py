"""Settings of the commands that set up and start workers."""

from __future__ import annotations

from dataclasses import dataclass

from hvdclip.config.fields import flag


@dataclass(frozen=True, kw_only=True)
class InstallConfig:
    mpi: bool | None = flag(None, "Build with MPI as well as Gloo.", unset="if MPI is installed")
    nccl: bool | None = flag(None, "Build with NCCL for GPUs.", unset="if there is a GPU")
    source: str | None = flag(None, "Horovod's source archive, for offline use.", unset="download")
    force: bool = flag(False, "Build again even if a cached wheel fits.")
