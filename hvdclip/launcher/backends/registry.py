"""The backends of a job. A new one is a module beside this one, and an entry here."""

from __future__ import annotations

from hvdclip.config.launcher import SshConfig
from hvdclip.launcher.backends.base import Backend
from hvdclip.launcher.backends.local import LocalBackend
from hvdclip.launcher.backends.ssh import SshBackend


def build_backends(ssh: SshConfig) -> list[Backend]:
    """Each host goes to the first that serves it."""
    return [LocalBackend(), SshBackend(ssh)]
