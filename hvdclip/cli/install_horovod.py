"""Build Horovod against the installed torch, or reuse a cached wheel.

Example:
  hvdclip install-horovod --no-mpi
"""

from __future__ import annotations

from collections.abc import Sequence

from hvdclip.cli.arguments import parse
from hvdclip.config.launcher import InstallConfig


def main(words: Sequence[str]) -> int:
    config = parse("install-horovod", __doc__, InstallConfig, words)
    from hvdclip.install.build import install_horovod

    print(f"Horovod {install_horovod(config)} is installed.")
    return 0
