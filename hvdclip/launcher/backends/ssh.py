"""Starts workers on other hosts over ssh."""

from __future__ import annotations

import shlex
import shutil

from hvdclip.config.launcher import SshConfig
from hvdclip.errors import UserError
from hvdclip.launcher.backends.base import BOOT

_SSH_FAILED = 255


class SshBackend:
    is_remote = True

    def __init__(self, config: SshConfig) -> None:
        self._config = config

    def serves(self, host: str) -> bool:
        return True

    def command(self, host: str) -> list[str]:
        if shutil.which("ssh") is None:
            raise UserError("other hosts need ssh. Install it (openssh-client).")
        config = self._config
        # For each setting ssh takes the first value, so the user's come first.
        options = [*config.ssh_option, "BatchMode=yes", "ConnectTimeout=10", "LogLevel=ERROR"]
        # A shared connection would outlive the client that we kill, and the worker with it.
        options += ["StrictHostKeyChecking=accept-new", "ControlPath=none"]
        command = ["ssh", "-T", *(word for option in options for word in ("-o", option))]
        command += ["-p", str(config.ssh_port)] if config.ssh_port else []
        command += ["-i", config.ssh_identity_file] if config.ssh_identity_file else []
        return [*command, "--", host, f"exec {shlex.join(BOOT)}"]

    def means_lost(self, exit_code: int) -> bool:
        """ssh says the same for a host that is gone and for a worker killed by a signal."""
        return exit_code == _SSH_FAILED
