"""Runs workers on the hosts that the user lists, over ssh unless a host is this machine."""

from __future__ import annotations

import functools
import shlex
import shutil

from hvdclip.config.launcher import LaunchConfig
from hvdclip.distributed.network import is_local, listening_address
from hvdclip.errors import UserError
from hvdclip.launcher.backends.base import (
    BOOT,
    Backend,
    Connection,
    ProcessConnection,
    Slot,
    numbered,
)
from hvdclip.launcher.hosts import Discovery, listed_hosts


class SshBackend(Backend):
    def __init__(self, config: LaunchConfig) -> None:
        if not any(config.discovery.sources):
            raise UserError("--backend ssh needs -H, --hostfile or --host-discovery-script.")
        self._config, self.is_fixed = config, config.discovery.hosts is not None
        self._is_local = functools.cache(is_local)  # It may ask a name server.
        look = functools.partial(listed_hosts, config.discovery)
        self._discovery = Discovery(look, every=None if self.is_fixed else 1)

    def slots(self) -> list[Slot]:
        return numbered(self._discovery.hosts)

    def listening_address(self, interface: str | None) -> str:
        return listening_address(self._discovery.hosts, interface)

    def is_remote(self, host: str) -> bool:
        return not self._is_local(host)

    def connect(self, host: str) -> Connection:
        return ProcessConnection(self._command(host) if self.is_remote(host) else BOOT)

    def close(self) -> None:
        self._discovery.stop()

    def _command(self, host: str) -> list[str]:
        if shutil.which("ssh") is None:
            raise UserError("other hosts need ssh. Install it (openssh-client).")
        config = self._config.ssh
        # For each setting ssh takes the first value, so the user's come first.
        options = [*config.ssh_option, "BatchMode=yes", "ConnectTimeout=10", "LogLevel=ERROR"]
        # A shared connection would outlive the client that we kill.
        options += ["StrictHostKeyChecking=accept-new", "ControlPath=none"]
        command = ["ssh", "-T", *(word for option in options for word in ("-o", option))]
        command += ["-p", str(config.ssh_port)] if config.ssh_port else []
        command += ["-i", config.ssh_identity_file] if config.ssh_identity_file else []
        return [*command, "--", host, f"exec {shlex.join(BOOT)}"]
