"""Its arguments are the modules to import before the first worker forks."""

from __future__ import annotations

import os
import signal
import sys

from hvdclip.distributed.network import raise_open_file_limit
from hvdclip.launcher.agent import worker
from hvdclip.launcher.agent.server import Server
from hvdclip.orphans import signal_when_orphaned


def main(modules: list[str]) -> None:
    # When the launcher ends, its workers must be awake to see that, and save.
    signal_when_orphaned(signal.SIGCONT)
    raise_open_file_limit()
    reports = os.dup(1)
    os.dup2(2, 1)  # Libraries print as they are imported.
    starter = worker.WorkerStarter(modules)
    starter.run(Server(reports, starter.warm_up).serve())


main(sys.argv[1:])
