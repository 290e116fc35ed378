"""The backends. A new one is a module beside this one, an entry here, and a choice of the flag."""

from __future__ import annotations

from collections.abc import Callable

from hvdclip.config.launcher import LaunchConfig
from hvdclip.errors import UserError
from hvdclip.launcher.backends import ray, slurm
from hvdclip.launcher.backends.base import Backend
from hvdclip.launcher.backends.local import LocalBackend
from hvdclip.launcher.backends.ssh import SshBackend

_BACKENDS: dict[str, Callable[[LaunchConfig], Backend]] = {
    "local": LocalBackend,
    "ssh": SshBackend,
    "slurm": slurm.SlurmBackend,
    "ray": ray.RayBackend,
}


def choose_backend(config: LaunchConfig) -> str:
    if config.backend is not None:
        return config.backend
    if any(config.discovery.sources):
        return "ssh"
    if config.ray_resources or ray.is_the_plain_choice():
        return "ray"
    return "slurm" if slurm.is_the_plain_choice(config) else "local"


def build_backend(config: LaunchConfig) -> Backend:
    name = choose_backend(config)
    if config.ray_resources and name != "ray":
        raise UserError(f"--ray-resources does nothing with the {name} backend. Leave it out.")
    return _BACKENDS[name](config)
